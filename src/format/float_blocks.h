// Scale rules for blocks of E2M1 and E4M3 elements. Each lane holds a block of its own.
#ifndef NIB_FORMAT_FLOAT_BLOCKS_H
#define NIB_FORMAT_FLOAT_BLOCKS_H

#include "format/block.h"

INLINE vint largest_magnitude_bits(const struct block *block) {
    vint largest = splat_int(0);
    FOR_EACH_PAIR (k, other, block)
        largest = max_int(largest, max_int(magnitude_bits(block->values[k]),
                                           magnitude_bits(block->values[other])));
    return largest;
}

// The squared error of encoding with this reciprocal of a scale, in units of that scale.
INLINE vfloat minifloat_error(struct minifloat type, const struct block *block, vfloat reciprocal) {
    vfloat error = splat(0);
    FOR_EACH_VALUE (k, block) {
        vfloat size = magnitude(block->values[k]) * reciprocal;
        vfloat miss = size - nearest_magnitude(type, size);
        error = fused(miss, miss, error);
    }
    return error;
}

// Blocks that are not `finite` get zero codes beside their NaN scale.
INLINE void encode_scaled(struct minifloat type, struct block *block, vfloat reciprocal,
                          vint finite) {
    FOR_EACH_VALUE (k, block)
        block->codes[k] =
            pick(finite, encode_minifloat(type, block->values[k] * reciprocal), splat_int(0));
}

// ---- MX: a power of two ----------------------------------------------------------------------

// The scale puts the largest magnitude in the type's top binade, or in the one below once its
// mantissa passes the rule's threshold.
INLINE vint mx_scale_byte(struct minifloat type, nib_rounding rounding, vint largest) {
    vint top = as_int(splat(type.largest)), carry = splat_int(0);
    if (rounding == NIB_ROUNDING_RCEIL) carry = F32_MANTISSA - (top & F32_MANTISSA);
    if (rounding == NIB_ROUNDING_EVEN) carry += 1 << (F32_MANTISSA_BITS - 1 - type.mantissa_bits);
    if (rounding == NIB_ROUNDING_CEIL) carry += F32_MANTISSA;
    vint exponent = (min_int(largest, splat_int(F32_INFINITY)) + carry) >> F32_MANTISSA_BITS;
    vint byte = max_int(exponent - ((top >> F32_MANTISSA_BITS) - 127), splat_int(0));
    if (type.bits == 4) { // at both ends of the range, MXFP4 does as AITER does
        bool upward = rounding == NIB_ROUNDING_RCEIL || rounding == NIB_ROUNDING_CEIL;
        // Its quotient, over 6 or over 4, rounds to zero for the least few subnormals.
        int32_t vanishing = rounding == NIB_ROUNDING_RCEIL ? 3 : 2;
        if (upward)
            byte = pick((largest > 0) & (largest <= vanishing), byte, max_int(byte, splat_int(1)));
        if (rounding == NIB_ROUNDING_EVEN) byte = pick(exponent == 255, splat_int(254), byte);
    }
    return byte;
}

INLINE vfloat e8m0_reciprocal(vint byte) { return decode_finite_e8m0(254 - byte); }

// Where the largest magnitude would round up to 2^128, it is clipped instead.
INLINE vint finite_mx_byte(struct minifloat type, vint largest, vint byte) {
    int32_t half_step = 1 << (F32_MANTISSA_BITS - 1 - type.mantissa_bits);
    return pick(largest < F32_INFINITY - half_step, byte,
                mx_scale_byte(type, NIB_ROUNDING_FLOOR, splat_int(F32_INFINITY - 1)));
}

INLINE void quantize_mx(struct minifloat type, nib_rounding rounding, struct block *block) {
    bool search = rounding == NIB_ROUNDING_SEARCH;
    bool is_named = rounding != NIB_ROUNDING_DEFAULT && !search;
    vint largest = largest_magnitude_bits(block), finite = largest < F32_INFINITY;
    vint byte = mx_scale_byte(type, is_named ? rounding : NIB_ROUNDING_RCEIL, largest);
    // To name a rule for MXFP4 is to ask for AITER's bytes.
    if (type.bits != 4 || !is_named) byte = finite_mx_byte(type, largest, byte);
    if (search) { // a larger scale than one that does not clip only loses values
        vint half = max_int(byte - 1, splat_int(0));
        vfloat error = minifloat_error(type, block, e8m0_reciprocal(byte));
        vfloat half_error = minifloat_error(type, block, e8m0_reciprocal(half)) * 0.25f;
        byte = pick(half_error < error, half, byte);
    }
    encode_scaled(type, block, e8m0_reciprocal(byte), finite);
    block->scale = pick(finite, byte, splat_int(E8M0_NAN));
}

// ---- NVFP4: an E4M3 scale under a global one -------------------------------------------------

INLINE float nvfp4_global_scale(float largest) {
    float scale = largest / (E4M3.largest * E2M1.largest);
    return largest == 0 ? 1 : scale < LEAST_GLOBAL_SCALE ? LEAST_GLOBAL_SCALE : scale;
}

// The largest scale byte under which every element is finite.
INLINE vint top_nvfp4_byte(float global) {
    if (global < 0x1p116f) return splat_int(E4M3_NAN - 1);
    vint byte = encode_minifloat(E4M3, splat(FLT_MAX / E2M1.largest / global));
    return pick(is_finite(E2M1.largest * decode_minifloat(E4M3, byte) * global), byte, byte - 1);
}

// The scales worth trying map the largest magnitude to about 6, or to about 4.
INLINE vint search_nvfp4(const struct block *block, vint usual, vint top, float global_reciprocal) {
    static const int STEPS[] = {0, -1, 1, 4, 5};
    struct search search = {0};
    vint best = usual;
    for (size_t i = 0; i < sizeof STEPS / sizeof *STEPS; i++) {
        vint byte = min_int(usual + STEPS[i], top);
        vfloat scale = decode_minifloat(E4M3, byte);
        vfloat error = minifloat_error(E2M1, block, global_reciprocal / scale);
        best = pick(improves(&search, i == 0, scale, error), byte, best);
    }
    return best;
}

INLINE void quantize_nvfp4(nib_rounding rounding, float global, struct block *block) {
    vint largest = largest_magnitude_bits(block), finite = largest < F32_INFINITY;
    vfloat wanted = as_float(largest) / E2M1.largest / global;
    vint byte = encode_minifloat(E4M3, at_least(magnitude(wanted), splat(E4M3.least_normal)));
    vint top = top_nvfp4_byte(global);
    byte = min_int(byte, top);
    if (rounding == NIB_ROUNDING_SEARCH) byte = search_nvfp4(block, byte, top, 1 / global);
    encode_scaled(E2M1, block, (1 / global) / decode_minifloat(E4M3, byte), finite);
    block->scale = pick(finite, byte, splat_int(E4M3_NAN));
}

// ---- FP8: a float scale ----------------------------------------------------------------------

// Rounds a scale, and keeps 448 times it finite.
INLINE vfloat fp8_scale(nib_dtype dtype, vfloat wanted) {
    return round_to_dtype(
        dtype, pick_float(is_finite(wanted), at_most(wanted, splat(0x1.22p119f)), wanted));
}

// What rounding to E4M3's four digits takes from a value, as if there were no subnormals. The
// product keeps only those digits of the value that is added in it.
INLINE vfloat e4m3_miss(vfloat value) {
    vfloat spread = splat(0x1p20f + 1);
    return fused(value, spread, -(value * spread));
}

// Scales one binade apart are alike, so the candidates spread over that range.
INLINE vfloat search_fp8(nib_dtype dtype, const struct block *block, vfloat usual) {
    enum { CANDIDATES = 8 };
    vfloat scales[CANDIDATES], reciprocals[CANDIDATES], errors[CANDIDATES];
    for (int i = 0; i < CANDIDATES; i++) {
        scales[i] = fp8_scale(dtype, usual * (1 + (float)i / (float)CANDIDATES));
        reciprocals[i] = 1 / scales[i];
        // All but the plain scale are charged the most that subnormals could add.
        errors[i] = splat(i ? (float)block->count * 0x1p-20f : 0);
    }
    // Side by side, since each sum over a long block waits on itself.
    for (int64_t k = 0; k < block->count; k++) {
        vfloat value = block->values[k];
        for (int i = 0; i < CANDIDATES; i++) {
            vfloat miss = e4m3_miss(value * reciprocals[i]);
            errors[i] = fused(miss, miss, errors[i]);
        }
    }
    struct search search = {0};
    vfloat best = usual;
    for (int i = 0; i < CANDIDATES; i++)
        best = pick_float(improves(&search, i == 0, scales[i], errors[i]), scales[i], best);
    return best;
}

// `largest` may come from more rows than the block holds.
INLINE void quantize_fp8(nib_dtype dtype, bool search, vint largest, struct block *block) {
    vfloat scale = fp8_scale(dtype, as_float(largest) / E4M3.largest);
    if (search) scale = search_fp8(dtype, block, scale);
    vint usable = is_usable(scale);
    FOR_EACH_VALUE (k, block)
        block->codes[k] =
            pick(usable, encode_minifloat(E4M3, block->values[k] / scale), splat_int(0));
    block->scale = encode_scale(dtype, scale);
}

#endif
