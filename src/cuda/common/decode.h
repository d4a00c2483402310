// From packed codes to an A fragment of f16 or bf16: all that a format adds to a kernel.
//
// Codes decode exactly, and their scale is left for the caller to apply in f32. So no scale can
// overflow or flush in f16. A decoder may instead fold the scale in. That is always safe in bf16,
// which has the range of f32, and in f16 for the outputs whose note says so.
#ifndef NIB_CUDA_COMMON_DECODE_H
#define NIB_CUDA_COMMON_DECODE_H

#include "cuda/common/weight.h"

constexpr uint32_t BOTH_HALVES = 0x00010001, SIGNS = 0x80008000;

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

INLINE float anchored(int bits, uint32_t word, int shift) {
    uint32_t bytes = bits == 4 ? word >> shift % 8 & 0x0F0F0F0F : word;
    return as_float((vint)permute_bytes(bytes, F32_ANCHOR, 0x7440 + shift / 8));
}

// What a lane knows of the current group of one of its two outputs. Each codec uses a few fields.
struct group_state {
    float scale; // left to apply
    float lift;  // the power of two that raises the whole output
    float gain, offset;
    uint32_t zero;                  // or what is added to the exponents of both outputs
    uint32_t scale_high, scale_low; // folded
};

template <int CODEC_INDEX, nib_dtype DTYPE, bool MAY_FOLD> struct decoder {
    static constexpr nib_element ELEMENT = CODEC[CODEC_INDEX].element;
    static constexpr nib_scale_kind SCALE = CODEC[CODEC_INDEX].scale;
    static constexpr int BITS = CODEC[CODEC_INDEX].bits, SPAN = CODEC[CODEC_INDEX].span;
    static constexpr int SUB_SPAN = CODEC[CODEC_INDEX].sub_span;
    static constexpr bool OFFSETS = CODEC[CODEC_INDEX].offsets;
    static constexpr bool INTEGERS = is_integer(ELEMENT);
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
    // Whether a code fits in the mantissa of DTYPE.
    static constexpr bool IN_PAIRS = BITS <= mantissa_bits(DTYPE);
    static constexpr uint32_t ANCHOR = pair_of_powers(DTYPE, mantissa_bits(DTYPE));

    // Fragments hold an output's weights times this power of two. bf16 is only ever lowered, to
    // keep its lifted scales finite.
    static DEVICE int shift_of(const output_note &note) {
        if (NVFP4) return -NVFP4_RESERVE;
        if (!LIFTS) return 0;
        return DTYPE == NIB_F16 ? note.f16_shift
                                : max_int(min_int(note.f16_shift, 0), -deficit_of(BITS, DTYPE));
    }

    // The note of the lane's first output.
    static DEVICE void start(const output_note *note, group_state groups[2]) {
        int deficit = FOLDS && !INTEGERS ? deficit_of(BITS, DTYPE) : 0;
        UNROLLED_FOR (side, 2)
            groups[side] = {.scale = power_of_two(-shift_of(note[side])),
                            .lift = power_of_two(shift_of(note[side]) + deficit)};
        if (ADDS_EXPONENTS)
            groups[0].zero = (shift_of(note[0]) + deficit + ((shift_of(note[1]) + deficit) << 16))
                             << mantissa_bits(DTYPE);
    }

    // It selects and does not branch, since it runs between products.
    static DEVICE void load_floats(const packed &weight, const uint8_t *plane, float values[2]) {
        const uint32_t *own = (const uint32_t *)(plane + lane_output() * weight.scale_bytes);
        bool is_wide = weight.scale_type == SCALE_F32;
        uint32_t first = own[0], second = is_wide ? own[1] : first;
        values[0] = as_float((vint)permute_bytes(first, 0, is_wide ? 0x3210 : 0x1044));
        values[1] = as_float((vint)permute_bytes(second, 0, is_wide ? 0x3210 : 0x3244));
        UNROLLED_FOR (side, 2)
            values[side] =
                weight.scale_type == SCALE_F16 ? half_of(NIB_F16, first, side) : values[side];
    }

    static DEVICE uint32_t load_bytes(const uint8_t *plane) {
        return ((const uint16_t *)plane)[lane_index() / 4];
    }

    static DEVICE void load_scales(const packed &weight, const uint8_t *header, float scales[2]) {
        if (SCALE == NIB_SCALE_FLOAT) return load_floats(weight, header, scales);
        uint32_t bytes = load_bytes(header);
        UNROLLED_FOR (side, 2) scales[side] = decode_finite_e8m0((vint)byte_of(bytes, side));
    }

    static DEVICE uint32_t load_spread_bytes(const uint8_t *plane) {
        return permute_bytes(load_bytes(plane), 0, 0x4140);
    }

    static DEVICE void set_scales(group_state groups[2], uint32_t both) {
        groups[0].scale_high = permute_bytes(both, 0, 0x1010);
        groups[1].scale_high = permute_bytes(both, 0, 0x3232);
    }

    static DEVICE uint32_t nvfp4_scales(const uint8_t *header) {
        uint32_t scales = place_floats(8, DTYPE, load_spread_bytes(header), 0);
        scales = raise_pair(DTYPE, scales, deficit_of(8, DTYPE));
        return raise_pair(DTYPE, scales, deficit_of(4, DTYPE) - NVFP4_RESERVE);
    }

    // Codes and offsets meet in f32. For f16, a power of two first brings them into its range.
    static DEVICE void set_offset(group_state &group, float scale, float offset) {
        float lift = LIFTS ? group.lift : 1;
        if (SCALES_GROUPS) {
            int shift = f16_shift_for(fused(magnitude(scale), 1 << BITS, magnitude(offset)));
            shift = max_int(shift - 7, -126); // should that bound have overflowed
            group.scale = power_of_two(-shift);
            lift = power_of_two(shift);
        }
        group.gain = scale * lift;
        group.offset = offset * lift;
    }

    static DEVICE void set_zero(group_state &group, float scale, uint32_t points, int side) {
        group.zero = IN_PAIRS ? permute_bytes(points, SIGNS | ANCHOR, 0x5050 + side * 0x0101)
                              : permute_bytes(points, F32_ANCHOR, 0x7440 + side);
        if (SCALES_GROUPS) group.scale = scale;
        if (LIFTS) scale *= group.lift;
        group.scale_high = pair_from_floats(DTYPE, scale, scale);
        float rest = scale - half_of(DTYPE, group.scale_high, 1);
        group.scale_low = pair_from_floats(DTYPE, rest, rest);
    }

    // Both products are exact.
    static DEVICE void apply_sub_header(const uint8_t *sub_header, float scales[2],
                                        float offsets[2]) {
        uint32_t sub_scales = load_bytes(sub_header), minimums = load_bytes(sub_header + PANEL);
        UNROLLED_FOR (side, 2) {
            scales[side] *= anchored(8, sub_scales, 8 * side) - as_float(F32_ANCHOR);
            offsets[side] *= anchored(8, minimums, 8 * side) - as_float(F32_ANCHOR);
        }
    }

    // `unit` counts within the header's span, and chooses its sub-block.
    static DEVICE void read_header(const packed &weight, const uint8_t *header, int unit,
                                   group_state groups[2]) {
        if (SCALE == NIB_SCALE_NONE) return;
        if (NVFP4) return set_scales(groups, nvfp4_scales(header));
        if (ADDS_EXPONENTS)
            return set_scales(groups,
                              (load_spread_bytes(header) << mantissa_bits(DTYPE)) + groups[0].zero);
        const uint8_t *zeros = header + PANEL * weight.scale_bytes;
        float scales[2], offsets[2] = {};
        uint32_t points = 0x0101u << (BITS - 1);
        load_scales(weight, header, scales);
        if (OFFSETS)
            load_floats(weight, zeros, offsets);
        else if (INTEGERS && weight.has_zero_points)
            points = load_bytes(zeros);
        if constexpr (SUB_SPAN != 0)
            apply_sub_header(zeros + PANEL * weight.scale_bytes +
                                 (uint32_t)unit / SUB_SPAN * SUB_HEADER_BYTES,
                             scales, offsets);
        UNROLLED_FOR (side, 2) {
            if (OFFSETS)
                set_offset(groups[side], scales[side], offsets[side]);
            else
                set_zero(groups[side], scales[side], points, side);
        }
    }

    static DEVICE uint32_t unscaled_pair(const group_state &group, uint32_t word, int shift) {
        if (!INTEGERS) {
            uint32_t placed = place_floats(BITS, DTYPE, word, shift);
            return FOLDS ? placed : raise_pair(DTYPE, placed, deficit_of(BITS, DTYPE));
        }
        if (IN_PAIRS) {
            uint32_t codes = BITS == 4 ? mask_and_set(word >> shift, 0x000F000F, ANCHOR)
                                       : permute_bytes(word, ANCHOR, shift ? 0x5351 : 0x5250);
            return pair_fma(DTYPE, codes, pair_of_powers(DTYPE, 0), group.zero);
        }
        // The differences are exact in bf16, so the floats' top halves are the result.
        float zero = as_float((vint)group.zero);
        return permute_bytes(as_int(anchored(BITS, word, shift) - zero),
                             as_int(anchored(BITS, word, shift + 16) - zero), 0x7632);
    }

    static DEVICE uint32_t pair(const group_state &group, uint32_t word, int shift) {
        if constexpr (BITS == 16) {
            nib_dtype stored = element_dtype(ELEMENT);
            if (stored == DTYPE) return word;
            float gain = SHIFTS ? group.lift : 1;
            return pair_from_floats(DTYPE, half_of(stored, word, 0) * gain,
                                    half_of(stored, word, 1) * gain);
        } else if constexpr (NVFP4) {
            return pair_product(DTYPE, place_floats(4, DTYPE, word, shift), group.scale_high);
        } else if constexpr (OFFSETS) {
            float values[2];
            UNROLLED_FOR (half, 2) {
                float code = anchored(BITS, word, shift + 16 * half) - as_float(F32_ANCHOR);
                values[half] = fused(code, group.gain, group.offset);
            }
            return pair_from_floats(DTYPE, values[0], values[1]);
        } else {
            uint32_t codes = unscaled_pair(group, word, shift);
            if (SCALES_GROUPS) return codes;
            if (BITS == 4 || SCALE != NIB_SCALE_FLOAT)
                return pair_product(DTYPE, codes, group.scale_high);
            // One scale may serve a whole tensor, so its own rounding would not average out.
            return pair_fma(DTYPE, codes, group.scale_high,
                            pair_product(DTYPE, codes, group.scale_low));
        }
    }

    // `codes` is the lane's loads of one step.
    static DEVICE words4 fragment(const group_state groups[2], const words4 *codes, int unit) {
        words4 pairs;
        UNROLLED_FOR (r, 4) {
            code_place place = place_of(BITS, unit, r);
            pairs.word[r] =
                pair(groups[r % 2], codes[place.word / 4].word[place.word % 4], place.shift);
        }
        return pairs;
    }
};

#endif
