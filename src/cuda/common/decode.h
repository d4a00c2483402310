// From packed codes to an A fragment of f16 or bf16: all that a format adds to a kernel.
//
// Codes decode exactly, and their scale is left for the caller to apply in f32. So no scale can
// overflow or flush in f16. A decoder may instead fold the scale in. That is always safe in bf16,
// which has the range of f32, and in f16 for the outputs whose note says so.
#ifndef NIB_CUDA_COMMON_DECODE_H
#define NIB_CUDA_COMMON_DECODE_H

#include "cuda/common/codes.h"

constexpr uint32_t SIGNS = 0x80008000;

ANYWHERE constexpr int mantissa_bits(nib_dtype dtype) { return dtype == NIB_F16 ? 10 : 7; }
ANYWHERE constexpr int exponent_bias(nib_dtype dtype) { return dtype == NIB_F16 ? 15 : 127; }

ANYWHERE constexpr uint32_t pair_of_powers(nib_dtype dtype, int exponent) {
    return ((uint32_t)(exponent_bias(dtype) + exponent) << mantissa_bits(dtype)) * BOTH_HALVES;
}

INLINE uint32_t byte_of(uint32_t word, int index) { return permute_bytes(word, 0, 0x4440 + index); }

INLINE uint32_t pair_product(nib_dtype dtype, uint32_t a, uint32_t b) {
    return pair_fma(dtype, a, b, SIGNS);
}

// Two E2M1 or E4M3 codes, `shift` bits into each half, as 2^-deficit_of() times their values.
// Their fields go to the same places in the wider type, and their signs to the top.
INLINE uint32_t place_floats(int bits, nib_dtype dtype, uint32_t word, int shift) {
    int low = mantissa_bits(dtype) - (bits == 4 ? 1 : 3), nibble = shift % 8;
    uint32_t sign = 1u << (low + bits - 1), field = ((1u << bits) - 1) << nibble;
    uint32_t kept = SIGNS | (sign - (1u << low)) * BOTH_HALVES;
    // The compiler cannot move this mask past the shift, which leaves it one instruction.
    uint32_t codes = mask_and_set(word >> (shift - nibble), field * BOTH_HALVES, 0);
    // Where there is room, a second copy of the code brings the sign. That product runs on the
    // multipliers, while a shift and an addition would queue for the integer unit with the masks.
    if (low + 2 * bits <= 16)
        return codes * ((1u << (low - nibble)) + (1u << (16 - bits - nibble))) & kept;
    return ((codes << (low - nibble)) + (0x8000 - sign) * BOTH_HALVES) & kept;
}

INLINE uint32_t raise_pair(nib_dtype dtype, uint32_t pair, int exponent) {
    return pair_product(dtype, pair, pair_of_powers(dtype, exponent));
}

// An NVFP4 code times its scale is exact in either type. The scale also makes up the code's
// deficit, but for this power of two, which keeps it finite.
constexpr int NVFP4_RESERVE = 7;

// An integer in the low bits of this float adds itself to its value.
constexpr uint32_t F32_ANCHOR = 0x4B000000;

INLINE float byte_as_float(uint32_t word, int index) {
    return as_float((vint)permute_bytes(word, F32_ANCHOR, 0x7440 + index)) - as_float(F32_ANCHOR);
}

// One half of a word, in both.
INLINE uint32_t spread_half(uint32_t word, int half) {
    return permute_bytes(word, 0, half ? 0x3232 : 0x1010);
}

// A grid with an offset, as (code - zero) * scale + rest. The zero point is the code whose value is
// least, so no term is much larger than the result, and each can be rounded to 16 bits.
struct centred_grid {
    float scale, rest;
    uint32_t zero; // in the low byte
};

INLINE centred_grid centre(int bits, float scale, float offset) {
    float zero = fminf(fmaxf(-offset * quick_reciprocal(scale), 0), (float)((1 << bits) - 1));
    zero += as_float(F32_ANCHOR);
    return {scale, fused(zero - as_float(F32_ANCHOR), scale, offset), (uint32_t)as_int(zero)};
}

// What a lane knows of the current group of one of its two outputs. Each codec uses a few fields.
struct group_state {
    float scale; // left to apply
    float lift;  // the power of two that raises the whole output
    float gain, offset;
    uint32_t zero;                  // or what is added to the exponents of both outputs
    uint32_t scale_high, scale_low; // folded
    uint32_t rest;
    uint32_t terms, rests, zeros; // of the sub-block that this lane works out for its neighbours
    const uint32_t (*table)[4];   // in the kernel's parameters
};

template <int CODEC_INDEX, nib_dtype DTYPE, bool MAY_FOLD> struct decoder {
    static constexpr nib_element ELEMENT = CODEC[CODEC_INDEX].element;
    static constexpr nib_scale_kind SCALE = CODEC[CODEC_INDEX].scale;
    static constexpr int BITS = CODEC[CODEC_INDEX].bits, SPAN = CODEC[CODEC_INDEX].span;
    static constexpr int SUB_SPAN = CODEC[CODEC_INDEX].sub_span,
                         SUB_BITS = CODEC[CODEC_INDEX].sub_bits;
    static constexpr bool OFFSETS = CODEC[CODEC_INDEX].offsets;
    static constexpr int SUB_HEADER_BITS = OFFSETS ? 2 * SUB_BITS : SUB_BITS;
    static constexpr bool CODEBOOK = ELEMENT == NIB_ELEMENT_IQ4;
    static constexpr bool TABLE = has_table(ELEMENT);
    // These decode with no deficit. A table's floats are first rounded to the type of the rows.
    static constexpr bool INTEGERS = is_integer(ELEMENT) || CODEBOOK || TABLE;
    static constexpr bool ANY_ZERO = takes_any_zero(CODEC[CODEC_INDEX]);
    static constexpr int INTEGER_BITS = CODEBOOK ? 8 : BITS;
    static constexpr bool NVFP4 = SCALE == NIB_SCALE_E4M3;
    static constexpr bool SHIFTS = is_bf16(ELEMENT) && DTYPE == NIB_F16;
    static constexpr bool FOLDS = MAY_FOLD && SCALE != NIB_SCALE_NONE && !NVFP4;
    // Whether group_state.scale changes with the group, or is the same for the whole output.
    static constexpr bool SCALES_GROUPS =
        SCALE != NIB_SCALE_NONE && !NVFP4 && !FOLDS && !(DTYPE == NIB_BF16 && OFFSETS);
    // A folded scale also makes up a small float's deficit.
    static constexpr bool LIFTS = SHIFTS || (FOLDS && (DTYPE == NIB_F16 || !INTEGERS));
    // bf16 has the exponents of E8M0, so lifting a scale is adding to its byte.
    static constexpr bool ADDS_EXPONENTS = FOLDS && SCALE == NIB_SCALE_E8M0 && DTYPE == NIB_BF16;
    // An integer in the low bits of this pair adds itself to its value.
    static constexpr uint32_t ANCHOR = pair_of_powers(DTYPE, mantissa_bits(DTYPE));
    // A byte has no room there in bf16. It is read as a subnormal instead, which the largest power
    // of two brings to 1 / WORTH of its value.
    static constexpr bool SUBNORMALS = INTEGERS && INTEGER_BITS > mantissa_bits(DTYPE);
    static constexpr float WORTH = SUBNORMALS ? 64 : 1;

    // Fragments hold an output's weights times this power of two. bf16 is only ever lowered, to
    // keep its lifted scales finite.
    static DEVICE int shift_of(const output_note &note) {
        if (NVFP4) return -NVFP4_RESERVE;
        if (!LIFTS) return 0;
        return DTYPE == NIB_F16 ? note.f16_shift
                                : max_int(min_int(note.f16_shift, 0), -deficit_of(BITS, DTYPE));
    }

    static DEVICE void find_table(const packed &weight, group_state groups[2]) {
        UNROLLED_FOR (side, 2) groups[side].table = weight.tables[DTYPE == NIB_BF16];
    }

    // The note of the lane's first output.
    static DEVICE void start(const packed &weight, const output_note *note, group_state groups[2]) {
        int deficit = FOLDS && !INTEGERS ? deficit_of(BITS, DTYPE) : 0;
        UNROLLED_FOR (side, 2)
            groups[side] = {.scale = power_of_two(-shift_of(note[side])),
                            .lift = power_of_two(shift_of(note[side]) + deficit)};
        find_table(weight, groups);
        if (ADDS_EXPONENTS)
            groups[0].zero = (shift_of(note[0]) + deficit + ((shift_of(note[1]) + deficit) << 16))
                             << mantissa_bits(DTYPE);
    }

    static DEVICE int scale_bytes(const packed &weight) {
        return SCALE == NIB_SCALE_F16 ? 2 : weight.scale_bytes;
    }

    // It selects and does not branch, since it runs between products.
    static DEVICE void load_floats(const packed &weight, const uint8_t *plane, float values[2]) {
        const uint32_t *own = (const uint32_t *)(plane + lane_output() * scale_bytes(weight));
        bool is_wide = SCALE == NIB_SCALE_FLOAT && weight.scale_type == SCALE_F32;
        bool is_f16 = SCALE == NIB_SCALE_F16 || weight.scale_type == SCALE_F16;
        uint32_t first = own[0], second = is_wide ? own[1] : first;
        values[0] = as_float((vint)permute_bytes(first, 0, is_wide ? 0x3210 : 0x1044));
        values[1] = as_float((vint)permute_bytes(second, 0, is_wide ? 0x3210 : 0x3244));
        UNROLLED_FOR (side, 2) values[side] = is_f16 ? half_of(NIB_F16, first, side) : values[side];
    }

    static DEVICE uint32_t load_bytes(const uint8_t *plane) {
        return ((const uint16_t *)plane)[lane_index() / 4];
    }

    static DEVICE void load_scales(const packed &weight, const uint8_t *header, float scales[2]) {
        if (SCALE != NIB_SCALE_E8M0) return load_floats(weight, header, scales);
        uint32_t bytes = load_bytes(header);
        UNROLLED_FOR (side, 2) scales[side] = decode_finite_e8m0((vint)byte_of(bytes, side));
    }

    static DEVICE uint32_t load_spread_bytes(const uint8_t *plane) {
        return permute_bytes(load_bytes(plane), 0, 0x4140);
    }

    static DEVICE void set_scales(group_state groups[2], uint32_t both) {
        UNROLLED_FOR (side, 2) groups[side].scale_high = spread_half(both, side);
    }

    static DEVICE uint32_t nvfp4_scales(const uint8_t *header) {
        uint32_t scales = place_floats(8, DTYPE, load_spread_bytes(header), 0);
        scales = raise_pair(DTYPE, scales, deficit_of(8, DTYPE));
        return raise_pair(DTYPE, scales, deficit_of(4, DTYPE) - NVFP4_RESERVE);
    }

    // The power of two that a group's values are raised by. Unless the note gives it, it brings
    // `bound` into the range of f16, with `margin` binades to spare.
    static DEVICE float lift_group(group_state &group, float bound, int margin) {
        if (!SCALES_GROUPS) return LIFTS ? group.lift : 1;
        int shift = max_int(f16_shift_for(bound) - margin, -126);
        group.scale = power_of_two(-shift);
        return power_of_two(shift);
    }

    // What takes the zero point in a byte of `points` from a pair of codes.
    static DEVICE uint32_t zero_pair(uint32_t points, int index) {
        if (!SUBNORMALS) return permute_bytes(points, SIGNS | ANCHOR, 0x5050 + index * 0x0101);
        return raise_pair(DTYPE, permute_bytes(points, SIGNS, 0x5050 + index * 0x0101), 127);
    }

    // A grid that is centred already has a `point` in its low byte, and an offset of zero.
    static DEVICE void set_offset(group_state &group, float scale, float offset, uint32_t point) {
        // The margin is for a bound that has overflowed.
        float lift = lift_group(group, fused(magnitude(scale), 1 << BITS, magnitude(offset)), 7);
        group.gain = scale * lift;
        group.offset = offset * lift;
        if (BITS == 8) return;
        centred_grid grid = centre(BITS, group.gain, group.offset);
        set_grid(group, pair_from_floats(DTYPE, grid.scale, grid.rest),
                 zero_pair(grid.zero | point, 0));
    }

    static DEVICE void set_grid(group_state &group, uint32_t scale_and_rest, uint32_t zero) {
        group.scale_high = spread_half(scale_and_rest, 0);
        group.rest = spread_half(scale_and_rest, 1);
        group.zero = zero;
    }

    static DEVICE void set_zero(group_state &group, float scale, uint32_t points, int side) {
        group.zero = zero_pair(points, side);
        scale *= WORTH;
        if (SCALES_GROUPS) group.scale = scale;
        if (LIFTS) scale *= group.lift;
        group.scale_high = pair_from_floats(DTYPE, scale, scale);
        float rest = scale - half_of(DTYPE, group.scale_high, 1);
        group.scale_low = pair_from_floats(DTYPE, rest, rest);
    }

    // ---- Sub-blocks --------------------------------------------------------------------------
    //
    // Four lanes have the same two outputs, so they share out the grids of a step's sub-blocks.
    // Each works out one of its outputs' over two units, or both over one.

    static DEVICE centred_grid sub_grid(const uint8_t *sub_headers, int side, uint32_t sub_block,
                                        float scale, float offset) {
        constexpr uint32_t WIDTH = SUB_HEADER_BITS, MASK = (1 << SUB_BITS) - 1;
        uint32_t bit = sub_block * WIDTH;
        const uint8_t *row =
            sub_headers + (lane_output() + side) * (DIVIDED_SPAN / SUB_SPAN * WIDTH / 8);
        uint32_t entry = row[bit / 8];
        if (WIDTH != 8) entry = (entry | row[(bit + WIDTH - 1) / 8] << 8) >> bit % 8;
        if (!OFFSETS) return {scale * (float)((int32_t)(entry << (32 - WIDTH)) >> (32 - WIDTH))};
        return centre(BITS, scale * (float)(entry & MASK),
                      offset * (float)(entry >> SUB_BITS & MASK));
    }

    static DEVICE void read_sub_blocks(const uint8_t *sub_headers, int unit, float scales[2],
                                       float offsets[2], group_state groups[2]) {
        UNROLLED_FOR (side, 2) {
            float lift = WORTH;
            if (DTYPE == NIB_BF16 && SCALES_GROUPS) {
                groups[side].scale = scales[side];
                scales[side] = 1;
            } else {
                float bound = fused(magnitude(scales[side]), 1 << INTEGER_BITS,
                                    OFFSETS ? magnitude(offsets[side]) : 0);
                lift *= lift_group(groups[side], bound, SUB_BITS);
            }
            scales[side] *= lift;
            offsets[side] *= lift;
        }
        uint32_t own = ((uint32_t)unit / STEP_UNITS * STEP_UNITS + lane_index() % 4) / SUB_SPAN;
        int side = SUB_SPAN == 2 ? lane_index() % 2 : 0;
        centred_grid first = sub_grid(sub_headers, side, own, side ? scales[1] : scales[0],
                                      side ? offsets[1] : offsets[0]);
        if constexpr (SUB_SPAN == 2) {
            groups[0].terms = pair_from_floats(DTYPE, first.scale, first.rest);
            groups[0].zeros = zero_pair(first.zero, 0);
        } else {
            centred_grid second = sub_grid(sub_headers, 1, own, scales[1], offsets[1]);
            groups[0].terms = pair_from_floats(DTYPE, first.scale, second.scale);
            groups[0].rests = pair_from_floats(DTYPE, first.rest, second.rest);
            groups[0].zeros = permute_bytes(first.zero, second.zero, 0x0040);
        }
    }

    static DEVICE void enter_sub_block(group_state groups[2], int unit) {
        auto fetch = [&](uint32_t word, int side) { return shuffle_in_quad(word, unit + side); };
        uint32_t middle = zero_pair(1u << (INTEGER_BITS - 1), 0);
        if constexpr (SUB_SPAN == 2) {
            UNROLLED_FOR (side, 2)
                set_grid(groups[side], fetch(groups[0].terms, side),
                         OFFSETS ? fetch(groups[0].zeros, side) : middle);
        } else {
            set_scales(groups, fetch(groups[0].terms, 0));
            uint32_t rests = OFFSETS ? fetch(groups[0].rests, 0) : 0;
            uint32_t zeros = OFFSETS ? fetch(groups[0].zeros, 0) : 0;
            UNROLLED_FOR (side, 2) {
                groups[side].rest = spread_half(rests, side);
                groups[side].zero = OFFSETS ? zero_pair(zeros, side) : middle;
            }
        }
    }

    // ---- What kernels call -------------------------------------------------------------------

    // These three are the weight's own, but cost less where the codec settles them.
    static DEVICE int header_bytes(const packed &weight) {
        if (SCALE != NIB_SCALE_F16) return SPAN ? PANEL : weight.header_bytes;
        int sub_blocks = SUB_SPAN ? DIVIDED_SPAN / max_int(SUB_SPAN, 1) : 0;
        return PANEL * ((OFFSETS ? 4 : 2) + sub_blocks * SUB_HEADER_BITS / 8);
    }

    static DEVICE int header_of(const packed &weight, int unit) {
        if constexpr (SPAN != 0) return (int)((uint32_t)unit / SPAN);
        if constexpr (SUB_SPAN != 0) return (int)((uint32_t)(weight.phase + unit) / DIVIDED_SPAN);
        return ::header_of(weight, unit);
    }

    static DEVICE int unit_in_header(const packed &weight, int unit) {
        if constexpr (SUB_SPAN != 0) return (weight.phase + unit) & (DIVIDED_SPAN - 1);
        return ::unit_in_header(weight, unit);
    }

    // `unit` counts within the header's span. With sub-blocks, each step must begin with this.
    static DEVICE void read_header(const packed &weight, const uint8_t *header, int unit,
                                   group_state groups[2]) {
        if (SCALE == NIB_SCALE_NONE) return;
        if (NVFP4) return set_scales(groups, nvfp4_scales(header));
        if (ADDS_EXPONENTS)
            return set_scales(groups,
                              (load_spread_bytes(header) << mantissa_bits(DTYPE)) + groups[0].zero);
        const uint8_t *zeros = header + PANEL * scale_bytes(weight);
        float scales[2], offsets[2] = {};
        uint32_t points = 0x0101u << (INTEGER_BITS - 1);
        load_scales(weight, header, scales);
        bool has_offsets = ANY_ZERO ? weight.has_offsets : OFFSETS;
        if (has_offsets)
            load_floats(weight, zeros, offsets);
        else if (is_integer(ELEMENT) && SCALE == NIB_SCALE_FLOAT && weight.has_zero_points)
            points = load_bytes(zeros);
        if constexpr (SUB_SPAN != 0) {
            read_sub_blocks(OFFSETS ? zeros + PANEL * scale_bytes(weight) : zeros, unit, scales,
                            offsets, groups);
        } else if constexpr (OFFSETS) {
            if (has_offsets) points = 0;
            UNROLLED_FOR (side, 2)
                set_offset(groups[side], scales[side], offsets[side], points >> 8 * side);
        } else {
            UNROLLED_FOR (side, 2) set_zero(groups[side], scales[side], points, side);
        }
    }

    static DEVICE uint32_t unscaled_pair(const group_state &group, const step_codes<BITS> &codes,
                                         int index) {
        if constexpr (!INTEGERS) {
            uint32_t placed =
                place_floats(BITS, DTYPE, codes.word_of(index), codes.shift_of(index));
            return FOLDS ? placed : raise_pair(DTYPE, placed, deficit_of(BITS, DTYPE));
        } else if constexpr (TABLE) {
            uint32_t word = codes.word_of(index);
            return permute_bytes(look_up_in(group.table[0], word, index / 2 % 2),
                                 look_up_in(group.table[1], word, index / 2 % 2),
                                 index % 2 ? 0x7351 : 0x6240);
        } else if constexpr (INTEGER_BITS < 8) {
            return pair_fma(DTYPE, codes.set_into(ANCHOR, index), pair_of_powers(DTYPE, 0),
                            group.zero);
        } else {
            uint32_t word = codes.word_of(index),
                     bytes = CODEBOOK ? look_up(word, index / 2 % 2) : word;
            bytes = permute_bytes(bytes, SUBNORMALS ? 0 : ANCHOR, index % 2 ? 0x5351 : 0x5250);
            return pair_fma(DTYPE, bytes, pair_of_powers(DTYPE, SUBNORMALS ? 127 : 0), group.zero);
        }
    }

    static DEVICE uint32_t pair(const group_state &group, const step_codes<BITS> &codes,
                                int index) {
        if constexpr (BITS == 16) {
            uint32_t word = codes.word_of(index);
            nib_dtype stored = element_dtype(ELEMENT);
            if (stored == DTYPE) return word;
            float gain = SHIFTS ? group.lift : 1;
            return pair_from_floats(DTYPE, half_of(stored, word, 0) * gain,
                                    half_of(stored, word, 1) * gain);
        } else if constexpr (NVFP4) {
            return pair_product(DTYPE,
                                place_floats(4, DTYPE, codes.word_of(index), codes.shift_of(index)),
                                group.scale_high);
        } else if constexpr (OFFSETS && BITS == 8) {
            float values[2];
            UNROLLED_FOR (half, 2) {
                float code = byte_as_float(codes.word_of(index), index % 2 + 2 * half);
                values[half] = fused(code, group.gain, group.offset);
            }
            return pair_from_floats(DTYPE, values[0], values[1]);
        } else {
            uint32_t levels = unscaled_pair(group, codes, index);
            if (OFFSETS) return pair_fma(DTYPE, levels, group.scale_high, group.rest);
            if (SCALES_GROUPS && !SUB_SPAN) return levels;
            if (BITS < 8 || SCALE != NIB_SCALE_FLOAT)
                return pair_product(DTYPE, levels, group.scale_high);
            // One scale may serve a whole tensor, so its own rounding would not average out.
            return pair_fma(DTYPE, levels, group.scale_high,
                            pair_product(DTYPE, levels, group.scale_low));
        }
    }

    // A whole warp takes the units of a step in order.
    static DEVICE words4 fragment(group_state groups[2], const step_codes<BITS> &codes, int unit) {
        if constexpr (SUB_SPAN != 0)
            if (unit % SUB_SPAN == 0) enter_sub_block(groups, unit);
        words4 pairs;
        UNROLLED_FOR (r, 4) pairs.word[r] = pair(groups[r % 2], codes, 4 * unit + r);
        return pairs;
    }
};

#endif
