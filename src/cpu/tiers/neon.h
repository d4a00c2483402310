// The vector operations of NEON, for the two Arm tiers.
#ifndef NIB_CPU_TIERS_NEON_H
#define NIB_CPU_TIERS_NEON_H

#define LANES 4
#include "cpu/tiers/vectors.h"

#include <arm_neon.h>

#define QUANTIZE_KERNELS nib_quantize_neon
#define SHUFFLE_KERNELS nib_shuffle_neon

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vint min_int(vint a, vint b) { return vminq_s32(a, b); }
INLINE vint max_int(vint a, vint b) { return vmaxq_s32(a, b); }
INLINE vfloat min_float(vfloat a, vfloat b) { return vminq_f32(a, b); }
INLINE vfloat max_float(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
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

INLINE vfloat look_up_floats(const float *table, vint codes) {
    uint8x16x4_t entries;
    memcpy(&entries, table, sizeof entries);
    return (vfloat)vqtbl4q_u8(entries, (uint8x16_t)((codes & 15) * 0x04040404 + 0x03020100));
}

#endif
