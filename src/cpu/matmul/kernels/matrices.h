// Arranges a tile for Arm's matrix instruction, which multiplies 2 outputs by 2 rows over 8 inputs.
// Its sums are as exact as a dot product's, so a tile may take either.
#ifndef NIB_CPU_MATMUL_KERNELS_MATRICES_H
#define NIB_CPU_MATMUL_KERNELS_MATRICES_H

#include "cpu/tiers/vectors.h"

#ifdef dot_matrices
enum { HAS_MATRICES = true };
#else
enum { HAS_MATRICES = false };
#define dot_matrices(sums, weights, rows) ((void)(rows), (sums))
#endif

// With one pair of rows, arranging the weights would cost what the instruction saves.
INLINE bool takes_matrices(enum form form, int rows) {
    return HAS_MATRICES && !is_float_form(form) && rows * digits_of(form) > 2;
}

INLINE int row_pairs(enum form form, int rows) { return (rows * digits_of(form) + 1) / 2; }

// Where a byte of one row of digits lies within a unit of a tile's activations.
INLINE int input_offset(enum form form, int rows, int digit_row, int byte) {
    if (!takes_matrices(form, rows)) return digit_row * steps_per_unit(form) * 4 + byte;
    return (byte / 8 * rows * digits_of(form) + digit_row) * 8 + byte % 8;
}

// From two vectors with an output in each lane, to two with half the outputs and both their words.
INLINE void to_matrices(vint *first, vint *second) {
    vint a = *first, b = *second;
    *first = (vint){a[0], b[0], a[1], b[1]};
    *second = (vint){a[2], b[2], a[3], b[3]};
}

INLINE void from_matrices(vint *first, vint *second) {
    vint a = *first, b = *second;
    *first = evens(0, a, b);
    *second = odds(0, a, b);
}

#endif
