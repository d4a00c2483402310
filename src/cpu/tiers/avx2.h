// The vector operations of AVX2 with FMA and F16C, for the two tiers with 256-bit vectors.
#ifndef NIB_CPU_TIERS_AVX2_H
#define NIB_CPU_TIERS_AVX2_H

#define LANES 8
#include "cpu/tiers/vectors.h"

#include <immintrin.h>

#define QUANTIZE_KERNELS nib_quantize_avx2
#define SHUFFLE_KERNELS nib_shuffle_avx2

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vint min_int(vint a, vint b) { return (vint)_mm256_min_epi32((__m256i)a, (__m256i)b); }
INLINE vint max_int(vint a, vint b) { return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE vfloat min_float(vfloat a, vfloat b) { return _mm256_min_ps(a, b); }
INLINE vfloat max_float(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE unsigned lane_mask(vint condition) {
    return (unsigned)_mm256_movemask_ps((vfloat)condition);
}

INLINE vint evens(int round, vint a, vint b) {
    return round < 2 ? (vint)_mm256_shuffle_ps((vfloat)a, (vfloat)b, 0x88)
                     : (vint)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x20);
}

INLINE vint odds(int round, vint a, vint b) {
    return round < 2 ? (vint)_mm256_shuffle_ps((vfloat)a, (vfloat)b, 0xDD)
                     : (vint)_mm256_permute2x128_si256((__m256i)a, (__m256i)b, 0x31);
}

INLINE vint gather(const float *values, vint indices) {
    return (vint)_mm256_i32gather_ps(values, (__m256i)indices, sizeof *values);
}

INLINE vint widen_bytes(const void *p) { return (vint)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
INLINE vint widen_halves(const void *p) { return (vint)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }

INLINE void store_bytes(void *p, vint v) {
    __m256i bytes = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0C080400));
    _mm_storeu_si64(
        p, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
}

INLINE void store_halves(void *p, vint v) {
    __m256i halves = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi64x(0x0D0C090805040100));
    _mm_storeu_si128(p, _mm256_castsi256_si128(_mm256_permute4x64_epi64(halves, 0x08)));
}

INLINE vfloat load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }

INLINE void store_f16(void *p, vfloat v) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vfloat f16_half_to_floats(vint v, int half) {
    return _mm256_cvtph_ps(half ? _mm256_extracti128_si256((__m256i)v, 1)
                                : _mm256_castsi256_si128((__m256i)v));
}

INLINE vint look_up_nibbles(const void *table, vint bytes, int high) {
    return (vint)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)),
                                     (__m256i)nibbles_of(bytes, high));
}

INLINE vfloat look_up_floats(const float *table, vint codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)codes),
                            _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)codes),
                            as_float(shift_left(codes, 28)));
}

#endif
