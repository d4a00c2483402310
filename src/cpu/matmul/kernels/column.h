// Reads the weights of a single input out of a packed panel.
#ifndef NIB_CPU_MATMUL_KERNELS_COLUMN_H
#define NIB_CPU_MATMUL_KERNELS_COLUMN_H

#include "cpu/matmul/kernels/decode.h"

INLINE struct input_place input_place_of(const struct layout *layout, int bits, int64_t input) {
    int per_word_bits = 5 - __builtin_ctz((unsigned)bits); // log2 of the codes in a word
    int64_t position = layout->position_of ? layout->position_of[input] : layout->lead + input;
    const struct segment *segment = &layout->segments[layout->segment_of_unit[position / UNIT]];
    int64_t within = position - (int64_t)segment->first_unit * UNIT;
    return (struct input_place){
        .word = segment->codes + (uint32_t)(within >> per_word_bits) * PANEL_VECTORS * VECTOR,
        .codes = segment->codes,
        .header = segment->header,
        .shift = code_shift(bits, (int)(within & ((1 << per_word_bits) - 1))),
    };
}

// Of an element with integer values, as unsigned.
INLINE vint read_code(int element, const uint8_t *words, int shift) {
    return decode_bytes(element, shift_right(load(words), shift), 0) & 0xFF;
}

// Each weight is code * code_worth() * scale. Under a float offset, `code` is all of it.
struct column {
    vfloat code, scale;
};

INLINE struct column read_column(int element, struct header_type type, const uint8_t *panel,
                                 struct input_place place, int vector) {
    const uint8_t *words = panel + place.word + vector * VECTOR;
    const uint8_t *header = panel + place.header, *zeros = header + type.zeros_at;
    if (type.has_sub_blocks) {
        struct grid grid = load_sub_block_grid(header, panel + place.codes, vector);
        return (struct column){integer_value(true, read_code(element, words, place.shift), grid),
                               splat(1)};
    }
    vfloat scale = load_scale(type.scale, header, vector);
    if (!has_integer_values(element))
        return (struct column){decode_floats(element, words, place.shift / element_bits(element)),
                               scale};
    vint code = read_code(element, words, place.shift);
    if (type.zero == NIB_ZERO_OFFSET)
        return (struct column){fused(to_float(code), scale, load_scale(type.scale, zeros, vector)),
                               splat(1)};
    code -= type.zero == NIB_ZERO_POINT ? widen_bytes(zeros + vector * LANES)
                                        : splat_int(code_offset(element));
    return (struct column){to_float(code), scale};
}

#endif
