// Multiplies one unit of 16 inputs into a tile's sums.
#ifndef NIB_CPU_MATMUL_KERNELS_UNIT_H
#define NIB_CPU_MATMUL_KERNELS_UNIT_H

#include "cpu/matmul/kernels/segment.h"
#include "cpu/matmul/kernels/stage.h"

enum { MOST_STEPS_AT_ONCE = 4 };

// x86 broadcasts each word of activations as it loads it. Arm multiplies by one lane of a vector.
INLINE vint load_inputs(const uint8_t *inputs) {
    return INPUT_WORDS == 1 ? broadcast(inputs) : load(inputs);
}

// `word` chooses among the INPUT_WORDS words that a tier loads at once.
INLINE vint multiply_add(enum form form, vint sum, vint weights, vint inputs, int word) {
    switch (form) {
    case FORM_FLOATS: return dot_floats(sum, weights, inputs, word);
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

// `vector` counts across the streams.
INLINE vint decode_in_stream(struct shape shape, const uint8_t *codes, int64_t stream_bytes,
                             int vector, int step) {
    codes += vector / PANEL_VECTORS * stream_bytes, vector %= PANEL_VECTORS;
    if (is_staged(shape.source)) return decode_staged(shape.source, codes, vector, step);
    return decode(shape.source, shape.form, codes, vector, step);
}

// Decodes `count` steps from `step` on, in every stream.
INLINE void decode_steps(struct shape shape, const uint8_t *codes, int64_t stream_bytes, int step,
                         int count, step_weights weights) {
    UNROLLED_FOR (i, count)
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
            weights[i][v] = decode_in_stream(shape, codes, stream_bytes, v, step + i);
}

// One row uses each vector of weights once, so it multiplies them as they are decoded, which takes
// fewer registers.
INLINE void multiply_one_row(struct shape shape, const uint8_t *codes, int64_t stream_bytes,
                             const uint8_t *inputs, int step, tile_sums sums) {
    vint word = load_inputs(inputs + input_offset(shape.form, 1, 0, 4 * step));
    UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
        sums[0][v] = multiply_add(shape.form, sums[0][v],
                                  decode_in_stream(shape, codes, stream_bytes, v, step), word, 0);
}

INLINE void multiply_steps(struct shape shape, int steps, const uint8_t *codes,
                           int64_t stream_bytes, const uint8_t *inputs, tile_sums sums) {
    UNROLLED_FOR (turn, steps / INPUT_WORDS) {
        int step = INPUT_WORDS == 1 ? step_in_turn(shape.form, turn) : turn * INPUT_WORDS;
        if (shape.rows * digits_of(shape.form) == 1 && INPUT_WORDS == 1) {
            multiply_one_row(shape, codes, stream_bytes, inputs, step, sums);
            continue;
        }
        step_weights weights;
        decode_steps(shape, codes, stream_bytes, step, INPUT_WORDS, weights);
        multiply_rows(shape, weights, inputs, step, sums);
    }
}

// `unit` counts within a segment of constant length. Only an override needs it.
INLINE void multiply_unit(struct shape shape, int unit, const uint8_t *codes, int64_t stream_bytes,
                          const uint8_t *inputs, tile_sums sums) {
    enum { LEAST_ROWS = 7 };
    const int parts = has_table(shape.source) ? 2 : 4; // of whole words
    (void)unit;
    staged_unit staged[MOST_STREAMS];
    if (is_staged(shape.source)) {
        UNROLLED_FOR (s, shape.streams)
            stage_unit(shape.source, codes + s * stream_bytes, staged[s]);
        __asm__("" : "+m"(staged));
        codes = (const uint8_t *)staged, stream_bytes = sizeof *staged;
    }
    // Over all 16 steps of a tall tile of floats, gcc loses track of the sums and copies them
    // about.
    bool in_parts = shape.form == FORM_FLOATS && shape.rows >= LEAST_ROWS && INPUT_WORDS == 1;
    int left = parts;
    _Pragma("GCC unroll 1") do {
        multiply_steps(shape, in_parts ? UNIT / parts : steps_per_unit(shape.form), codes,
                       stream_bytes, inputs, sums);
        codes += source_unit_bytes(shape.source, shape.form) / parts;
        inputs += UNIT / parts * sizeof(float);
    }
    while (in_parts && --left);
    if (in_parts) pin_sums(shape, sums);
}

#endif
