// A tile for Arm's matrix instruction, which multiplies 2 outputs by 2 rows over 8 inputs.
// Its sums are as exact as a dot product's, so a tile may take either.
#ifndef NIB_CPU_TIERS_OVERRIDES_MATRICES_H
#define NIB_CPU_TIERS_OVERRIDES_MATRICES_H

#include "cpu/tiers/neon_matmul.h"
#include "cpu/tiers/overrides/matrix_inputs.h"

#define input_offset matrix_input_offset

#include "cpu/matmul/kernels/table.h"

INLINE vint dot_matrices(vint sums, vint weights, vint rows) {
    __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(rows));
    return sums;
}

INLINE int row_pairs(enum form form, int rows) { return (rows * digits_of(form) + 1) / 2; }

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

INLINE void matrices_start(struct shape shape, tile_sums sums, struct headers headers,
                           const uint8_t *notes) {
    start_segment(shape, sums, headers, notes);
    UNROLLED_FOR (pair, row_pairs(shape.form, shape.rows)) {
        UNROLLED_FOR (v, PANEL_VECTORS) {
            if (2 * pair + 1 == shape.rows * digits_of(shape.form))
                sums[2 * pair + 1][v] = sums[2 * pair][v];
            to_matrices(&sums[2 * pair][v], &sums[2 * pair + 1][v]);
        }
    }
}

// An odd last row is paired with whatever follows it, and those sums are dropped.
INLINE void matrices_unit(struct shape shape, int unit, const uint8_t *codes, int64_t stream_bytes,
                          const uint8_t *inputs, tile_sums sums) {
    (void)unit;
    UNROLLED_FOR (turn, steps_per_unit(shape.form) / 2) {
        step_weights weights;
        decode_steps(shape, codes, stream_bytes, 2 * turn, 2, weights);
        UNROLLED_FOR (v, PANEL_VECTORS)
            if (shape.source != WIDENED) to_matrices(&weights[0][v], &weights[1][v]);
        UNROLLED_FOR (pair, row_pairs(shape.form, shape.rows)) {
            vint rows = load(inputs + input_offset(shape.form, shape.rows, 2 * pair, 8 * turn));
            UNROLLED_FOR (half, 2)
                UNROLLED_FOR (v, PANEL_VECTORS)
                    sums[2 * pair + half][v] =
                        dot_matrices(sums[2 * pair + half][v], weights[half][v], rows);
        }
    }
}

INLINE void matrices_end(struct shape shape, tile_sums sums, struct headers headers,
                         const uint8_t *notes, vfloat *totals) {
    UNROLLED_FOR (pair, row_pairs(shape.form, shape.rows))
        UNROLLED_FOR (v, PANEL_VECTORS) from_matrices(&sums[2 * pair][v], &sums[2 * pair + 1][v]);
    end_segment(shape, sums, headers, notes, totals);
}

INLINE void matrices_widen_unit(int element, enum form form, bool is_last, const uint8_t *codes,
                                const vint *shifts, vint *excess, uint8_t *widened) {
    (void)is_last, (void)excess;
    unit_weights decoded;
    decode_unit(element, form, codes, shifts, decoded);
    UNROLLED_FOR (turn, steps_per_unit(form) / 2)
        UNROLLED_FOR (v, PANEL_VECTORS)
            to_matrices(&decoded[2 * turn][v], &decoded[2 * turn + 1][v]);
    store_unit(form, decoded, widened);
}

#define TILE(name) matrices_##name
#define TILE_START matrices_start
#define TILE_UNIT matrices_unit
#define TILE_END matrices_end
#define TILE_WIDEN_UNIT matrices_widen_unit
#include "cpu/matmul/kernels/loop.h"

// The heights for which takes_matrices() holds. Every widened tile is among them.
#define HEIGHTS_FROM_2(X, ...) X(__VA_ARGS__, 2) HEIGHTS_FROM_3(X, __VA_ARGS__)
#define EACH_MATRICES_KERNEL(X)                                                                    \
    EACH_INTEGER_SOURCE(HEIGHTS_FROM_3, X, matrices, FORM_BYTES)                                   \
    EACH_INTEGER_SOURCE(HEIGHTS_FROM_2, X, matrices, FORM_DIGITS)

EACH_MATRICES_KERNEL(DEFINE_KERNEL)
DEFINE_WIDEN(matrices, FORM_BYTES)
DEFINE_WIDEN(matrices, FORM_DIGITS)

#define MATRICES_ENTRIES                                                                           \
    EACH_MATRICES_KERNEL(LIST_KERNEL)                                                              \
    LIST_WIDEN(matrices, FORM_BYTES) LIST_WIDEN(matrices, FORM_DIGITS)

#endif
