// AVX-512 with VNNI and VBMI: Ice Lake, Zen 4 and later.
//
// vpdpbusd and vpdpwssd sum straight into 32 bits, so every integer format multiplies at full
// rate, and 16-bit activations cost exactly two digits.
#define LANES 16
#include "cpu/tiers/x86.h"

#define TIER nib_tier_avx512
#define TIER_NAME "avx512"

enum { SUM_REGISTERS = 28, FOLDS_SCALES = true, FAST_SEGMENT_UNITS = 8, CHUNK_BYTES = 256 << 10 };

enum { TALLEST_TILE = 10, FORMS_TAKEN = (1 << FORMS) - 1 - (1 << FORM_DIGITS) };

enum { WIDENING_ROWS = 64 }; // no shorter batch repays it

// Zen multiplies bf16 pairs at twice the rate of f32. Intel's cores gain nothing from it.
INLINE bool has_quick_pairs(void) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}

// Zen has two vector adders beside its two multipliers. Intel's cores do both on the same two
// ports.
INLINE bool has_spare_adders(void) { return __builtin_cpu_is("amd"); }

INLINE enum form form_for(int element, nib_precision precision, int64_t rows) {
    if (has_integer_values(element)) {
        if (precision == NIB_FAST) return FORM_BYTES;
        // E2M1's look-ups leave no room for crossing, until it is widened.
        bool tall = rows > (element == NIB_ELEMENT_E2M1 ? WIDENING_ROWS : 6);
        return tall && has_spare_adders() ? FORM_CROSSED : FORM_SHORTS;
    }
    return precision == NIB_FAST && element != NIB_ELEMENT_F16 && has_quick_pairs() ? FORM_PAIRS
                                                                                    : FORM_FLOATS;
}

// Integer segments are short, so their totals stay in registers too, where crossing leaves room.
INLINE int tile_rows(enum form form, bool widened) {
    if (form == FORM_CROSSED) return 9;
    return !is_float_form(form) ? 6 / digits_of(form) : widened ? 7 : 10;
}

INLINE int streams_for(enum form form, int rows) {
    (void)form, (void)rows;
    return 1;
}

// Most elements decode in the gaps between multiplies, but shuffles take a multiplier's port.
INLINE bool widens(int element, enum form form, int64_t rows, bool zeros) {
    bool shuffles =
        element == NIB_ELEMENT_E2M1 || (element == NIB_ELEMENT_E4M3 && form == FORM_PAIRS);
    return (shuffles || zeros) && rows > WIDENING_ROWS;
}

INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vint min_int(vint a, vint b) { return (vint)_mm512_min_epi32((__m512i)a, (__m512i)b); }
INLINE vint max_int(vint a, vint b) { return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b); }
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

INLINE vint dot_bytes(vint sum, vint weights, vint inputs, int word) {
    (void)word;
    ACCUMULATE("vpdpbusd", sum, weights, inputs,
               _mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs));
    return sum;
}

INLINE vint dot_shorts(vint sum, vint weights, vint inputs) {
    ACCUMULATE("vpdpwssd", sum, weights, inputs,
               _mm512_dpwssd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs));
    return sum;
}

INLINE vint dot_bf16(vint sum, vint weights, vint inputs) {
    ACCUMULATE("vdpbf16ps", sum, weights, inputs,
               _mm512_dpbf16_ps(as_float(sum), (__m512bh)weights, (__m512bh)inputs));
    return sum;
}
#define dot_pairs dot_bf16

// Every E4M3 value over 256 is a bf16 value. A subnormal code has 0 to 2 zeros to shift out.
#define ZEROS(code) ((code) < 2 ? 2 : (code) < 4 ? 1 : 0)
#define AS_BF16(code)                                                                              \
    ((code) >= 8 ? ((code) << 4) + (112 << 7)                                                      \
     : (code)    ? ((code) << (5 + ZEROS(code))) + ((111 - ZEROS(code)) << 7)                      \
                 : 0)
#define BYTES_2(code, shift)                                                                       \
    (uint8_t)(AS_BF16(code) >> (shift)), (uint8_t)(AS_BF16((code) + 1) >> (shift))
#define BYTES_8(code, shift)                                                                       \
    BYTES_2(code, shift), BYTES_2((code) + 2, shift), BYTES_2((code) + 4, shift),                  \
        BYTES_2((code) + 6, shift)
#define BYTES_32(code, shift)                                                                      \
    BYTES_8(code, shift), BYTES_8((code) + 8, shift), BYTES_8((code) + 16, shift),                 \
        BYTES_8((code) + 24, shift)
#define BYTES_128(shift)                                                                           \
    {BYTES_32(0, shift), BYTES_32(32, shift), BYTES_32(64, shift), BYTES_32(96, shift)}

INLINE __m512i look_up_7_bits(const uint8_t *table, vint bytes) {
    return _mm512_permutex2var_epi8((__m512i)load(table), (__m512i)bytes,
                                    (__m512i)load(table + VECTOR));
}

// The two codes of each output that lie in one half of `words`, as bf16.
INLINE vint e4m3_pair(vint words, int half) {
    static const uint8_t LOW[] = BYTES_128(0), HIGH[] = BYTES_128(8);
    vint high = (vint)look_up_7_bits(HIGH, words) | (words & ~0x7F7F7F7F);
    vint order = lane_numbers() * 0x02020202 + 0x41014000 + half * 0x20202020;
    return (vint)_mm512_permutex2var_epi8(look_up_7_bits(LOW, words), (__m512i)order,
                                          (__m512i)high);
}

#include "cpu/kernels/table.h"
