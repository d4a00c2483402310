// The vector operations in plain C, which also define what each means.
#ifndef NIB_CPU_TIERS_PORTABLE_H
#define NIB_CPU_TIERS_PORTABLE_H

#define LANES 4
#include "cpu/tiers/vectors.h"

#include <math.h>

#define QUANTIZE_KERNELS nib_quantize_portable
#define SHUFFLE_KERNELS nib_shuffle_portable

// a * b + c, rounded once.
#ifdef __aarch64__
INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    UNROLLED_FOR (i, LANES) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}
#else
#include <emmintrin.h>

// The C library takes far longer on a CPU without the instruction. In doubles the product is exact,
// and a sum that is rounded to odd loses nothing by being rounded again.
INLINE vfloat fused_low_half(vfloat a, vfloat b, vfloat c) {
    __m128d product = _mm_cvtps_pd(a) * _mm_cvtps_pd(b), addend = _mm_cvtps_pd(c);
    __m128d sum = product + addend, part = sum - product;
    __m128d outward_error = ((product - (sum - part)) + (addend - part)) * sum;
    __m128i too_far = (__m128i)_mm_cmplt_pd(outward_error, _mm_setzero_pd());
    __m128i too_near = (__m128i)_mm_cmpgt_pd(outward_error, _mm_setzero_pd());
    return _mm_cvtpd_ps((__m128d)(((__m128i)sum + too_far) | ((too_far | too_near) & 1)));
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) {
    vfloat high = fused_low_half(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c));
    return _mm_movelh_ps(fused_low_half(a, b, c), high);
}
#endif

INLINE vint min_int(vint a, vint b) { return pick(a < b, a, b); }
INLINE vint max_int(vint a, vint b) { return pick(a > b, a, b); }

// Beside NaN, or between the two zeros, these may give either.
INLINE vfloat min_float(vfloat a, vfloat b) { return as_float(pick(a < b, as_int(a), as_int(b))); }
INLINE vfloat max_float(vfloat a, vfloat b) { return as_float(pick(a > b, as_int(a), as_int(b))); }

// Bit i is set if lane i of a comparison is true.
INLINE unsigned lane_mask(vint condition) {
    vint bits = condition & (vint){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}

// In rounds 0 and 1, the even or odd lanes of `a` and then of `b`, within each 128 bits. In the
// later rounds of wider tiers, their even or odd runs of 128 bits.
INLINE vint evens(int round, vint a, vint b) { return (void)round, (vint){a[0], a[2], b[0], b[2]}; }
INLINE vint odds(int round, vint a, vint b) { return (void)round, (vint){a[1], a[3], b[1], b[3]}; }

INLINE vint gather(const float *values, vint at) {
    return as_int((vfloat){values[at[0]], values[at[1]], values[at[2]], values[at[3]]});
}

typedef uint8_t lane_bytes __attribute__((vector_size(LANES), aligned(1)));
typedef uint16_t lane_halves __attribute__((vector_size(2 * LANES), aligned(1)));

// One unsigned byte or half word per lane. The stores keep the low bits.
INLINE vint widen_bytes(const void *p) {
    return __builtin_convertvector(*(const lane_bytes *)p, vint);
}
INLINE vint widen_halves(const void *p) {
    return __builtin_convertvector(*(const lane_halves *)p, vint);
}
INLINE void store_bytes(void *p, vint v) {
    *(lane_bytes *)p = __builtin_convertvector(v, lane_bytes);
}
INLINE void store_halves(void *p, vint v) {
    *(lane_halves *)p = __builtin_convertvector(v, lane_halves);
}

// Replaces each byte by the entry of a 16-byte table that its low or high nibble names.
INLINE vint look_up_nibbles(const uint8_t *table, vint bytes, int high) {
    vubyte entries = (vubyte)nibbles_of(bytes, high);
    for (int i = 0; i < VECTOR; i++) entries[i] = table[entries[i]];
    return (vint)entries;
}

// Gives each lane the entry of a table of 16 that its low four bits name.
INLINE vfloat look_up_floats(const float *table, vint codes) {
    return as_float(gather(table, codes & 15));
}

#include "format/codecs.h"

INLINE vfloat load_f16(const void *p) { return decode_f16(widen_halves(p)); }
INLINE void store_f16(void *p, vfloat v) { store_halves(p, encode_f16(v)); }

// The first or second LANES of the f16 values that fill a vector.
INLINE vfloat f16_half_to_floats(vint v, int half) {
    return load_f16((const uint8_t *)&v + half * VECTOR / 2);
}

#endif
