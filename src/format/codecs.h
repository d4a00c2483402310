// How scales are encoded, and how a code of any element is decoded.
#ifndef NIB_FORMAT_CODECS_H
#define NIB_FORMAT_CODECS_H

#include "format/elements/integer.h"
#include "format/elements/iq4.h"
#include "format/elements/minifloat.h"
#include "format/elements/table.h"

enum { E8M0_NAN = 0xFF };

// Byte 0 is 2^-127, a subnormal. The NaN byte reads as infinity.
INLINE vfloat decode_finite_e8m0(vint byte) {
    return as_float(max_int(byte << F32_MANTISSA_BITS, as_int(splat(0x1p-127f))));
}

INLINE vfloat decode_e8m0(vint byte) {
    return pick_float(byte == E8M0_NAN, not_a_number(), decode_finite_e8m0(byte));
}

// ---- 16-bit floats ---------------------------------------------------------------------------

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

// ---- Codes -----------------------------------------------------------------------------------

// The exact value on a grid, rounded once. Any global scale is still to be applied.
INLINE vfloat decode_value(nib_entry entry, bool has_offset, vint code, struct grid grid) {
    if (entry == NIB_ENTRY_UNSIGNED) return integer_value(has_offset, code, grid);
    if (entry == NIB_ENTRY_IQ4) return iq4_value(code) * grid.scale;
    if (is_table_entry(entry)) return table_value(entry, code) * grid.scale;
    return minifloat_value(entry, code) * grid.scale;
}

// Both products are exact.
INLINE struct grid sub_block_grid(struct grid whole, vint sub_scale, vint minimum) {
    return (struct grid){whole.scale * to_float(sub_scale), whole.zero,
                         whole.offset * to_float(minimum)};
}

#endif
