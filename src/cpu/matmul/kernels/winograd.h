// Winograd's inner product, which trades a multiply for two additions:
//
//     w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
//
// Preparing sums the last term. Widening sums the one before, or else the tile does. It stays
// exact: a byte fits beside a 16-bit activation, and 32-bit sums may wrap on the way, as the tier's
// dot_shorts() must allow. Crossing the first two of every four steps keeps all the ports busy.
#ifndef NIB_CPU_MATMUL_KERNELS_WINOGRAD_H
#define NIB_CPU_MATMUL_KERNELS_WINOGRAD_H

#include "cpu/tiers/vectors.h"

enum { WINOGRAD_STEPS = 4 };

INLINE vint add_shorts(vint a, vint b) { return (vint)((vushort)a + (vushort)b); }

INLINE vint dot_winograd(vint sum, vint w0, vint w1, vint x0, vint x1) {
    return dot_shorts(sum, add_shorts(w0, x1), add_shorts(w1, x0));
}

// The products x0 x1 among a vector of activations that begins at `first` within its unit.
INLINE vint input_products(vint whole, int first) {
    vint crossed = ((lane_numbers() + first) & 6) == 0;
    return evens(0, whole, whole) * odds(0, whole, whole) & crossed;
}

#endif
