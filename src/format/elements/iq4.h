// The element of iq4_nl and iq4_xs: 16 values that crowd around zero, as weights do.
#ifndef NIB_FORMAT_ELEMENTS_IQ4_H
#define NIB_FORMAT_ELEMENTS_IQ4_H

#include "format/arithmetic.h"

// The values, as bytes that count from IQ4_MIDDLE.
#define IQ4_BYTES 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241

enum { IQ4_MIDDLE = 128 };

#ifdef __cplusplus
// A GPU thread cannot index its registers, so it shifts the table.
INLINE vint iq4_byte(vint code) {
    const uint8_t bytes[16] = {IQ4_BYTES};
    uint64_t half = 0;
    UNROLLED_FOR (i, 8) half |= (uint64_t)(code & 8 ? bytes[8 + i] : bytes[i]) << 8 * i;
    return (vint)(half >> 8 * (code & 7) & 0xFF);
}
#else
INLINE vint iq4_byte(vint code) {
    static const uint8_t BYTES[16] = {IQ4_BYTES};
    return look_up_nibbles(BYTES, code, 0) & 0xFF;
}
#endif

INLINE vfloat iq4_value(vint code) { return to_float(iq4_byte(code) - IQ4_MIDDLE); }

// The nearest value is that of this code or of the next. A line passes close enough to them all.
INLINE vint iq4_code_near(vfloat position) {
    vint rounded = as_int(fused(position, splat(0.073f), splat(7.44f)) + ROUNDER);
    vint first = as_int(splat(ROUNDER));
    return min_int(max_int(rounded, first), first + 14) & 15;
}

INLINE vint is_past_iq4(vint code, vfloat position) {
    return position + position > iq4_value(code) + iq4_value(code + 1);
}

INLINE vint encode_iq4(vfloat position) {
    vint code = iq4_code_near(position);
    return pick(is_past_iq4(code, position), code + 1, code);
}

INLINE vfloat nearest_iq4(vfloat position) {
    vint code = iq4_code_near(position);
    return pick_float(is_past_iq4(code, position), iq4_value(code + 1), iq4_value(code));
}

#endif
