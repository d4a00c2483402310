// Cholesky's factorization, and the tile of sums that error feedback shares with it.
//
// Every sum is one chain of fused steps in an order that no tile changes, so all tiers and thread
// counts give the same bits.
#ifndef NIB_CPU_QUANTIZE_KERNELS_FACTOR_H
#define NIB_CPU_QUANTIZE_KERNELS_FACTOR_H

#include "cpu/quantize/jobs.h"
#include "cpu/tiers/lanes.h"

#include <math.h>

// A tile fills the registers: it is SLAB_BANDS vectors by TILE_INPUTS.
enum { SLAB = SLAB_BANDS * LANES, TILE_INPUTS = LANES == 16 ? 8 : 4 };

// A float for each row of a slab.
struct slab_column {
    vfloat band[SLAB_BANDS];
};

INLINE void add_multiple(struct slab_column *sum, const struct slab_column *term, float factor) {
    UNROLLED_FOR (b, SLAB_BANDS) sum->band[b] = fused(term->band[b], splat(factor), sum->band[b]);
}

// Adds a term to each sum of a tile, times a factor of that sum's own.
INLINE void add_to_tile(struct slab_column sums[TILE_INPUTS], const struct slab_column *term,
                        const float *factors, int64_t stride) {
    struct slab_column held;
    UNROLLED_FOR (b, SLAB_BANDS) held.band[b] = term->band[b];
    UNROLLED_FOR (i, TILE_INPUTS) add_multiple(&sums[i], &held, factors[i * stride]);
}

// Finishes the square of slab `own` that lies under the diagonal square of slab `above`. The
// squares to the left of both are done, and so is that diagonal square, unless it is this one.
static void factor_square(float *factor, int64_t own, int64_t above) {
    struct slab_column *columns = (struct slab_column *)factor_slab(factor, SLAB, own);
    float *pivot_rows = factor_slab(factor, SLAB, above);
    for (int64_t row = 0; row < SLAB; row += TILE_INPUTS) {
        int64_t first = above * SLAB + row;
        struct slab_column sums[TILE_INPUTS];
        UNROLLED_FOR (i, TILE_INPUTS) {
            UNROLLED_FOR (b, SLAB_BANDS) sums[i].band[b] = -columns[first + i].band[b];
        }
        for (int64_t k = 0; k < first; k++)
            add_to_tile(sums, &columns[k], pivot_rows + k * SLAB + row, 1);
        UNROLLED_FOR (i, TILE_INPUTS) {
            UNROLLED_FOR (b, SLAB_BANDS) columns[first + i].band[b] = sums[i].band[b];
        }
        for (int64_t i = 0; i < TILE_INPUTS; i++) {
            struct slab_column *column = &columns[first + i];
            for (int64_t k = first; k < first + i; k++)
                add_multiple(column, &columns[k], pivot_rows[k * SLAB + row + i]);
            float *diagonal = pivot_rows + (first + i) * SLAB + row + i;
            float root = own == above ? sqrtf(-*diagonal) : *diagonal;
            UNROLLED_FOR (b, SLAB_BANDS) column->band[b] /= -root;
            if (own == above) *diagonal = root;
        }
    }
}

#endif
