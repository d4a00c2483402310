// The element of iq4_nl and iq4_xs: 16 values that crowd around zero, as weights do.
#ifndef NIB_FORMAT_ELEMENTS_IQ4_H
#define NIB_FORMAT_ELEMENTS_IQ4_H

#include "format/arithmetic.h"

// The values, as bytes that count from IQ4_MIDDLE.
#define IQ4_BYTES 1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241

enum { IQ4_MIDDLE = 128 };

#if !defined(__cplusplus) && (defined(__AVX2__) || defined(__ARM_NEON))
INLINE vint iq4_byte(vint code) {
    static const uint8_t BYTES[16] = {IQ4_BYTES};
    return look_up_nibbles(BYTES, code, 0) & 0xFF;
}
#else
// With no instruction that looks up bytes, each bit of the code halves the table.
INLINE vint iq4_byte(vint code) {
    const uint8_t bytes[16] = {IQ4_BYTES};
    vint words[4];
    UNROLLED_FOR (i, 4) {
        uint32_t word = 0;
        UNROLLED_FOR (j, 4) word |= (uint32_t)bytes[4 * i + j] << 8 * j;
        words[i] = splat_int((int32_t)word);
    }
    UNROLLED_FOR (i, 2) words[i] = pick((code & 8) != 0, words[i + 2], words[i]);
    vint word = pick((code & 4) != 0, words[1], words[0]);
    word = pick((code & 2) != 0, word >> 16, word);
    return pick((code & 1) != 0, word >> 8, word) & 0xFF;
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
