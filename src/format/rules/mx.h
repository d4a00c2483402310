// The MX formats' scale: a power of two.
#ifndef NIB_FORMAT_RULES_MX_H
#define NIB_FORMAT_RULES_MX_H

#include "format/rules/block.h"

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

INLINE struct encoder choose_mx_grid(const struct rule *rule, struct block *block) {
    struct minifloat type = minifloat_of(rule->element);
    nib_rounding rounding = rule->rounding;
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
    block->scale = pick(finite, byte, splat_int(E8M0_NAN));
    return (struct encoder){.grid = {.scale = decode_e8m0(block->scale)},
                            .usable = finite,
                            .reciprocal = e8m0_reciprocal(byte)};
}

#endif
