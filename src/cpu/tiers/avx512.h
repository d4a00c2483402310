// The vector operations of AVX-512 with VBMI.
#ifndef NIB_CPU_TIERS_AVX512_H
#define NIB_CPU_TIERS_AVX512_H

#define LANES 16
#include "cpu/tiers/vectors.h"

#include <immintrin.h>

#define QUANTIZE_KERNELS nib_quantize_avx512
#define SHUFFLE_KERNELS nib_shuffle_avx512

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vint min_int(vint a, vint b) { return (vint)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE vint max_int(vint a, vint b) { return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE vfloat min_float(vfloat a, vfloat b) { return _mm512_min_ps(a, b); }
INLINE vfloat max_float(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE unsigned lane_mask(vint condition) { return _mm512_movepi32_mask((__m512i)condition); }

INLINE vint evens(int round, vint a, vint b) {
    return round < 2 ? (vint)_mm512_shuffle_ps((vfloat)a, (vfloat)b, 0x88)
                     : (vint)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0x88);
}

INLINE vint odds(int round, vint a, vint b) {
    return round < 2 ? (vint)_mm512_shuffle_ps((vfloat)a, (vfloat)b, 0xDD)
                     : (vint)_mm512_shuffle_i32x4((__m512i)a, (__m512i)b, 0xDD);
}

INLINE vint gather(const float *values, vint indices) {
    return (vint)_mm512_i32gather_ps((__m512i)indices, values, sizeof *values);
}

INLINE vint widen_bytes(const void *p) { return (vint)_mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
INLINE vint widen_halves(const void *p) {
    return (vint)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}
INLINE void store_bytes(void *p, vint v) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)v)); }
INLINE void store_halves(void *p, vint v) {
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16((__m512i)v));
}

// Sanitizers cannot see into these, and the simulation's would touch the whole vector.
#ifndef INSTRUMENTED
#define MASKS_BYTES
INLINE vint load_part(const void *p, int64_t bytes) {
    return (vint)_mm512_maskz_loadu_epi8((1ULL << bytes) - 1, p);
}
INLINE void store_part(void *p, int64_t bytes, vint v) {
    _mm512_mask_storeu_epi8(p, (1ULL << bytes) - 1, (__m512i)v);
}
#endif

INLINE vfloat load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }

INLINE void store_f16(void *p, vfloat v) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat f16_half_to_floats(vint v, int half) {
    return _mm512_cvtph_ps(half ? _mm512_extracti64x4_epi64((__m512i)v, 1)
                                : _mm512_castsi512_si256((__m512i)v));
}

// vpermb reads six bits of each index, so a table repeated four times needs no mask.
INLINE vint look_up_nibbles(const void *table, vint bytes, int high) {
    return (vint)_mm512_permutexvar_epi8((__m512i)(high ? shift_right(bytes, 4) : bytes),
                                         _mm512_broadcast_i32x4(_mm_loadu_si128(table)));
}

INLINE vfloat look_up_floats(const float *table, vint codes) {
    return _mm512_permutexvar_ps((__m512i)codes, as_float(load(table)));
}

#endif
