// Element and scale encodings, lane by lane.
//
// This file and the scale rules use only C's operators and a few functions (as_float, as_int,
// splat, splat_int, pick, lane_mask, fused, min_int, max_int, to_float) on `vfloat` and `vint`. The
// includer defines those at any width, so that every back end makes its bytes from one source. A
// comparison gives -1 in a vector and 1 in a scalar, so its result may only go to `&`, `pick` and
// `lane_mask`.
#ifndef NIB_FORMAT_CODECS_H
#define NIB_FORMAT_CODECS_H

#include "format/format.h"

enum {
    F32_MANTISSA_BITS = 23,
    F32_MANTISSA = 0x007FFFFF,
    F32_INFINITY = 0x7F800000,
    F32_NAN = 0x7FC00000,
    F32_MAGNITUDE = 0x7FFFFFFF,
    E8M0_NAN = 0xFF,
    E4M3_NAN = 0x7F,
};

// Adding this rounds a float below 2^22 to an integer, which then fills its low bits.
#define ROUNDER 0x1.8p23f

// Magnitudes order as their bits do, with NaN above infinity.
INLINE vint magnitude_bits(vfloat value) { return as_int(value) & F32_MAGNITUDE; }
INLINE vfloat magnitude(vfloat value) { return as_float(magnitude_bits(value)); }
INLINE vfloat not_a_number(void) { return as_float(splat_int(F32_NAN)); }

INLINE vfloat pick_float(vint condition, vfloat yes, vfloat no) {
    return as_float(pick(condition, as_int(yes), as_int(no)));
}

// Both leave NaN in `value` as it is.
INLINE vfloat at_most(vfloat value, vfloat top) { return pick_float(value > top, top, value); }
INLINE vfloat at_least(vfloat value, vfloat low) { return pick_float(value < low, low, value); }

INLINE vfloat round_to_whole(vfloat value) { return (value + ROUNDER) - ROUNDER; }
INLINE vint round_to_int(vfloat value) { return as_int(value + ROUNDER) - as_int(splat(ROUNDER)); }

// ---- Small floats ----------------------------------------------------------------------------

struct minifloat {
    int bits, mantissa_bits;
    float least_normal, largest;
};

#define E2M1 ((struct minifloat){4, 1, 1, 6})
#define E4M3 ((struct minifloat){8, 3, 0x1p-6f, 448})
#define HALF ((struct minifloat){16, 10, 0x1p-14f, 65536}) // which encodes as infinity

INLINE vfloat saturate(struct minifloat type, vfloat value) {
    return as_float(min_int(magnitude_bits(value), as_int(splat(type.largest))));
}

// The power of two that sets the spacing of the type's values around `size`.
INLINE vint binade_of(struct minifloat type, vfloat size) {
    return max_int(as_int(size) & F32_INFINITY, as_int(splat(type.least_normal)));
}

// The magnitude that encode_minifloat would give.
INLINE vfloat nearest_magnitude(struct minifloat type, vfloat value) {
    vfloat size = saturate(type, value);
    vfloat anchor = as_float(binade_of(type, size) +
                             ((F32_MANTISSA_BITS - type.mantissa_bits) << F32_MANTISSA_BITS));
    return (size + anchor) - anchor;
}

// Rounds to nearest, ties to even, and saturates.
INLINE vint encode_minifloat(struct minifloat type, vfloat value) {
    vfloat size = saturate(type, value);
    // The codes below the binade go into the anchor's last places, where the sum adds the rest.
    int shift = F32_MANTISSA_BITS - type.mantissa_bits, sign = 1 << (type.bits - 1);
    vint binade = binade_of(type, size), least = binade_of(type, splat(0));
    vint anchor = binade + (binade >> shift) + ((shift << F32_MANTISSA_BITS) - (least >> shift));
    return (as_int(size + as_float(anchor)) & (sign - 1)) |
           ((as_int(value) >> (32 - type.bits)) & sign);
}

// Reads every code as finite. No step is subnormal, which would be slow on Intel.
INLINE vfloat decode_minifloat(struct minifloat type, vint code) {
    vfloat least = splat(type.least_normal);
    vint field = (code & ((1 << (type.bits - 1)) - 1)) << (F32_MANTISSA_BITS - type.mantissa_bits);
    vfloat halved = as_float(field + as_int(least * 0.5f));
    vfloat size = as_float(min_int(as_int(halved), as_int(fused(halved, splat(2), -least))));
    return as_float(as_int(size) | ((code >> (type.bits - 1)) << 31));
}

INLINE vint is_e4m3_nan(vint code) { return (code & E4M3_NAN) == E4M3_NAN; }

INLINE vfloat decode_e4m3(vint code) {
    return pick_float(is_e4m3_nan(code), not_a_number(), decode_minifloat(E4M3, code));
}

// Byte 0 is 2^-127, a subnormal. The NaN byte reads as infinity.
INLINE vfloat decode_finite_e8m0(vint byte) {
    return as_float(max_int(byte << F32_MANTISSA_BITS, as_int(splat(0x1p-127f))));
}

INLINE vfloat decode_e8m0(vint byte) {
    return pick_float(byte == E8M0_NAN, not_a_number(), decode_finite_e8m0(byte));
}

// ---- 16-bit floats ---------------------------------------------------------------------------

INLINE vint is_nan(vfloat value) { return magnitude_bits(value) > F32_INFINITY; }

INLINE vint encode_bf16(vfloat value) {
    vint bits = pick(is_nan(value), splat_int(F32_NAN), as_int(value));
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) & 0xFFFF;
}

INLINE vfloat decode_bf16(vint code) { return as_float(code << 16); }

INLINE vint encode_f16(vfloat value) {
    return pick(is_nan(value), splat_int(0x7E00), encode_minifloat(HALF, value));
}

INLINE vfloat decode_f16(vint code) {
    vint finite = as_int(decode_minifloat(HALF, code));
    return as_float(pick((code & 0x7C00) == 0x7C00, finite | F32_INFINITY, finite));
}

INLINE vint encode_float(nib_dtype dtype, vfloat value) {
    if (dtype == NIB_F32) return pick(is_nan(value), splat_int(F32_NAN), as_int(value));
    return dtype == NIB_F16 ? encode_f16(value) : encode_bf16(value);
}

INLINE vfloat round_to_dtype(nib_dtype dtype, vfloat value) {
    if (dtype == NIB_F32) return value;
    return dtype == NIB_F16 ? decode_f16(encode_f16(value)) : decode_bf16(encode_bf16(value));
}

#endif
