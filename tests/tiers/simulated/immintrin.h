// Stands in for the compiler's header: what AVX2 lacks comes from SIMDe.
#ifndef TESTS_TIERS_IMMINTRIN_H
#define TESTS_TIERS_IMMINTRIN_H
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/gfni.h>

// SIMDe 0.8.2 does not have these four.
typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));
typedef uint16_t sixteen_halves __attribute__((vector_size(32)));
typedef int32_t sixteen_words __attribute__((vector_size(64)));

#define _mm512_cvtepu8_epi32(v) __builtin_convertvector((sixteen_bytes)(v), sixteen_words)
#define _mm512_cvtepi32_epi8(v)                                                                    \
    ((__m128i) __builtin_convertvector((sixteen_words)(v), sixteen_bytes))
#define _mm512_cvtepi32_epi16(v)                                                                   \
    ((__m256i) __builtin_convertvector((sixteen_words)(v), sixteen_halves))
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(v, rounding)                                                               \
    _mm256_set_m128i(_mm256_cvtps_ph(((__m256 *)&(v))[1], rounding),                               \
                     _mm256_cvtps_ph(((__m256 *)&(v))[0], rounding))

// SIMDe's adds in another order than the instruction, and keeps subnormals.
static inline float flushed(float value) {
    return __builtin_fabsf(value) < __FLT_MIN__ ? value * 0 : value;
}

static inline __m512 dot_bf16_pairs(__m512 sums, sixteen_words a, sixteen_words b) {
    for (int shift = 0; shift <= 16; shift += 16) {
        __m512 x = (__m512)(a << shift & ~0xFFFF), y = (__m512)(b << shift & ~0xFFFF);
        for (int i = 0; i < 16; i++)
            sums[i] = flushed(__builtin_fmaf(flushed(x[i]), flushed(y[i]), flushed(sums[i])));
    }
    return sums;
}
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps(sums, a, b) dot_bf16_pairs(sums, (sixteen_words)(a), (sixteen_words)(b))

#endif
