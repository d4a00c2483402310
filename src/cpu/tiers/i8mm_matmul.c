// NEON with 8-bit matrix multiplies: Graviton 3, Apple M2, Cortex-A510 and later.
#include "cpu/tiers/neon_matmul.h"

#define TIER nib_tier_i8mm
#define TIER_NAME "i8mm"

enum { TALLEST_TILE = 12 };

// smmla needs only two steps of weights at a time, which leaves room for a taller tile.
INLINE int tile_rows(enum form form, bool widened) {
    return (!widened ? 8 : is_float_form(form) ? 10 : 12) / digits_of(form);
}

// kernels/matrices.h explains the arrangement.
INLINE vint multiply_matrices(vint sums, vint weights, vint rows) {
    __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(rows));
    return sums;
}
#define dot_matrices multiply_matrices

#include "cpu/matmul/kernels/table.h"
