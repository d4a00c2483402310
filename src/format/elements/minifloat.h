// Elements that are small floats.
#ifndef NIB_FORMAT_ELEMENTS_MINIFLOAT_H
#define NIB_FORMAT_ELEMENTS_MINIFLOAT_H

#include "format/arithmetic.h"

enum { E4M3_NAN = 0x7F };

struct minifloat {
    int bits, mantissa_bits;
    float least_normal, largest;
};

#define E2M1 ((struct minifloat){4, 1, 1, 6})
#define E4M3 ((struct minifloat){8, 3, 0x1p-6f, 448})
#define HALF ((struct minifloat){16, 10, 0x1p-14f, 65536}) // which encodes as infinity

INLINE struct minifloat minifloat_of(int element) {
    return element_of(element).entry == NIB_ENTRY_E2M1 ? E2M1 : E4M3;
}

// Whether some code is NaN.
INLINE bool has_nan(int element) { return element_of(element).entry == NIB_ENTRY_E4M3; }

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

INLINE vfloat minifloat_value(nib_entry entry, vint code) {
    return entry == NIB_ENTRY_E4M3 ? decode_e4m3(code) : decode_minifloat(E2M1, code);
}

#endif
