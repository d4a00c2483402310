// Multiplies one unit of 16 inputs into a tile's sums.
#ifndef NIB_CPU_MATMUL_KERNELS_UNIT_H
#define NIB_CPU_MATMUL_KERNELS_UNIT_H

#include "cpu/matmul/kernels/segment.h"

enum { MOST_STEPS_AT_ONCE = 4 };

// x86 broadcasts each word of activations as it loads it. Arm multiplies by one lane of a vector.
INLINE vint load_inputs(const uint8_t *inputs) {
    return INPUT_WORDS == 1 ? broadcast(inputs) : load(inputs);
}

// `word` chooses among the INPUT_WORDS words that a tier loads at once.
INLINE vint multiply_add(enum form form, vint sum, vint weights, vint inputs, int word) {
    switch (form) {
    case FORM_FLOATS: return dot_floats(sum, weights, inputs, word);
    case FORM_BF16: return dot_pairs(sum, weights, inputs);
    case FORM_SHORTS: return dot_shorts(sum, weights, inputs);
    default: return dot_bytes(sum, weights, inputs, word);
    }
}

// A dot product of bf16 pairs is two fused multiply-adds, the second input's first. Floats keep
// that order, so that the two forms give the same bits.
INLINE int step_in_turn(enum form form, int turn) { return turn ^ (form == FORM_FLOATS); }

typedef vint step_weights[MOST_STEPS_AT_ONCE][MOST_VECTORS];

INLINE void multiply_rows(struct shape shape, vint weights[][MOST_VECTORS], const uint8_t *inputs,
                          int step, tile_sums sums) {
    UNROLLED_FOR (r, shape.rows * digits_of(shape.form)) {
        vint words = load_inputs(inputs + input_offset(shape.form, shape.rows, r, 4 * step));
        UNROLLED_FOR (turn, INPUT_WORDS) {
            int word = step_in_turn(shape.form, turn) % INPUT_WORDS;
            UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
                sums[r][v] = multiply_add(shape.form, sums[r][v], weights[word][v], words, word);
        }
    }
}

INLINE void multiply_crossed_rows(struct shape shape, step_weights weights, const uint8_t *inputs,
                                  int step, tile_sums sums) {
    UNROLLED_FOR (v, PANEL_VECTORS)
        if (crosses_weights(shape))
            sums[shape.rows][v] = dot_shorts(sums[shape.rows][v], weights[0][v], weights[1][v]);
    UNROLLED_FOR (r, shape.rows) {
        vint words[WINOGRAD_STEPS];
        UNROLLED_FOR (i, WINOGRAD_STEPS) {
            words[i] = broadcast(inputs + input_offset(shape.form, shape.rows, r, 4 * (step + i)));
            UNROLLED_FOR (v, PANEL_VECTORS) {
                if (i == 1)
                    sums[r][v] =
                        dot_winograd(sums[r][v], weights[0][v], weights[1][v], words[0], words[1]);
                if (i > 1) sums[r][v] = dot_shorts(sums[r][v], weights[i][v], words[i]);
            }
        }
    }
}

// An odd last row is paired with whatever follows it, and those sums are dropped.
INLINE void multiply_row_pairs(struct shape shape, step_weights weights, const uint8_t *inputs,
                               int step, tile_sums sums) {
    UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
        if (shape.source != WIDENED) to_matrices(&weights[0][v], &weights[1][v]);
    UNROLLED_FOR (pair, row_pairs(shape.form, shape.rows)) {
        vint rows = load(inputs + input_offset(shape.form, shape.rows, 2 * pair, 4 * step));
        UNROLLED_FOR (half, 2)
            UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
                sums[2 * pair + half][v] =
                    dot_matrices(sums[2 * pair + half][v], weights[half][v], rows);
    }
}

INLINE bool deals_twins(struct shape shape) {
    return shape.twinned && shape.source != WIDENED && shape.units == 2;
}

INLINE void multiply_steps(struct shape shape, int steps, int unit, const uint8_t *codes,
                           int64_t stream_bytes, const uint8_t *inputs, tile_sums sums) {
    bool matrices = takes_matrices(shape.form, shape.rows);
    // Two steps of E4M3 pairs share their look-ups, which clang would repeat.
    bool two = matrices || (shape.source == NIB_ELEMENT_E4M3 && shape.form == FORM_BF16);
    int at_once = shape.form == FORM_WINOGRAD ? WINOGRAD_STEPS : two ? 2 : INPUT_WORDS;

    UNROLLED_FOR (turn, steps / at_once) {
        int step = at_once == 1 ? step_in_turn(shape.form, turn) : turn * at_once;
        step_weights weights;
        UNROLLED_FOR (i, at_once) {
            UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) {
                const uint8_t *stream = codes + v / PANEL_VECTORS * stream_bytes;
                int vector = v % PANEL_VECTORS;
                weights[i][v] = deals_twins(shape)
                                    ? decode_twins(stream, unit, vector, step + i)
                                    : decode(shape.source, shape.form, stream, vector, step + i);
            }
        }
        if (shape.form == FORM_WINOGRAD)
            multiply_crossed_rows(shape, weights, inputs, step, sums);
        else if (matrices)
            multiply_row_pairs(shape, weights, inputs, step, sums);
        else
            UNROLLED_FOR (i, at_once / INPUT_WORDS)
                multiply_rows(shape, weights + i, inputs, step + i, sums);
    }
}

// `unit` counts within the segment, and matters only to twins.
INLINE void multiply_unit(struct shape shape, int unit, const uint8_t *codes, int64_t stream_bytes,
                          const uint8_t *inputs, tile_sums sums) {
    enum { LEAST_ROWS = 7, PARTS = 4, PART_STEPS = UNIT / PARTS };
    if (shape.form != FORM_FLOATS || shape.rows < LEAST_ROWS || INPUT_WORDS > 1) {
        multiply_steps(shape, steps_per_unit(shape.form), unit, codes, stream_bytes, inputs, sums);
        return;
    }
    // Over all 16 steps of a tall tile, gcc loses track of the sums and copies them about.
    _Pragma("GCC unroll 1") for (int part = 0; part < PARTS; part++) {
        multiply_steps(shape, PART_STEPS, unit, codes, stream_bytes, inputs, sums);
        codes += source_unit_bytes(shape.source, shape.form) / PARTS;
        inputs += PART_STEPS * sizeof(float);
    }
    pin_sums(shape, sums);
}

#endif
