// The vocabulary that the two Arm tiers share.
//
// sdot multiplies by one lane of a vector, so one load serves four steps. NEON has no dot product
// of 16-bit integers, so `accurate` takes two digits.
#ifndef NIB_CPU_TIERS_NEON_H
#define NIB_CPU_TIERS_NEON_H

#define LANES 4
#include "cpu/kernels/vectors.h"

#include <arm_neon.h>

enum {
    SUM_REGISTERS = 16,
    INPUT_WORDS = 4,
    SIGNED_DOTS = true,
    FOLDS_SCALES = true,
    FAST_SEGMENT_UNITS = 8,
    CHUNK_BYTES = 32 << 10
};

enum { FORMS_TAKEN = 1 << FORM_BYTES | 1 << FORM_DIGITS | 1 << FORM_FLOATS };

INLINE enum form form_for(int element, nib_precision precision, int64_t rows) {
    (void)rows;
    if (!has_integer_values(element)) return FORM_FLOATS;
    return precision == NIB_FAST ? FORM_BYTES : FORM_DIGITS;
}

// A float segment is one long chain, and two of them cannot keep four multipliers busy.
INLINE int streams_for(enum form form, int rows) {
    return form == FORM_FLOATS && rows == 1 ? 2 : 1;
}

// Decoding takes the multipliers' own pipes, so it pays as soon as a third tile would repeat it.
INLINE bool widens(int element, enum form form, int64_t rows, bool zeros) {
    (void)zeros, (void)element;
    return rows * digits_of(form) > 16;
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vint min_int(vint a, vint b) { return vminq_s32(a, b); }
INLINE vint max_int(vint a, vint b) { return vmaxq_s32(a, b); }
INLINE unsigned lane_mask(vint condition) {
    return (unsigned)vaddvq_s32(condition & (vint){1, 2, 4, 8});
}

INLINE vint evens(int round, vint a, vint b) { return (void)round, vuzp1q_s32(a, b); }
INLINE vint odds(int round, vint a, vint b) { return (void)round, vuzp2q_s32(a, b); }

INLINE vint gather(const float *values, vint at) {
    return as_int((vfloat){values[at[0]], values[at[1]], values[at[2]], values[at[3]]});
}

INLINE vint widen_bytes(const void *p) {
    uint32_t word;
    memcpy(&word, p, sizeof word);
    return (vint)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word))));
}

INLINE vint widen_halves(const void *p) { return (vint)vmovl_u16((uint16x4_t)vld1_u8(p)); }

INLINE void store_bytes(void *p, vint v) {
    uint8x16_t bytes = vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)splat_int(0x0C080400));
    memcpy(p, &bytes, LANES);
}

INLINE void store_halves(void *p, vint v) { vst1_u8(p, (uint8x8_t)vmovn_s32(v)); }

INLINE vfloat load_f16(const void *p) { return vcvt_f32_f16((float16x4_t)vld1_u8(p)); }
INLINE void store_f16(void *p, vfloat v) { vst1_u8(p, (uint8x8_t)vcvt_f16_f32(v)); }

INLINE vfloat f16_half_to_floats(vint v, int half) {
    return half ? vcvt_high_f32_f16((float16x8_t)v) : vcvt_f32_f16(vget_low_f16((float16x8_t)v));
}

INLINE vint look_up_nibbles(const uint8_t *table, vint bytes, int high) {
    return (vint)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles_of(bytes, high));
}

INLINE vint dot_shorts(vint sum, vint weights, vint inputs) {
    int16x8_t a = (int16x8_t)weights, b = (int16x8_t)inputs;
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

// Sums grow in assembly, which keeps each in its register. The lane must be a literal.
#define BY_LANE(instruction, lane)                                                                 \
    case lane:                                                                                     \
        __asm__ volatile(instruction "[" #lane "]" : "+w"(sum) : "w"(weights), "w"(inputs));       \
        break;
#define BY_WORD(instruction)                                                                       \
    switch (word) {                                                                                \
        BY_LANE(instruction, 0)                                                                    \
        BY_LANE(instruction, 1)                                                                    \
        BY_LANE(instruction, 2) BY_LANE(instruction, 3) default : __builtin_unreachable();         \
    }

INLINE vint dot_floats(vint sum, vint weights, vint inputs, int word) {
    BY_WORD("fmla %0.4s, %1.4s, %2.s")
    return sum;
}

INLINE vint dot_bytes(vint sum, vint weights, vint inputs, int word) {
    BY_WORD("sdot %0.4s, %1.16b, %2.4b")
    return sum;
}

#endif
