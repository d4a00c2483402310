// AVX-512 with VNNI and VBMI: Ice Lake, Zen 4 and later.
//
// vpdpbusd and vpdpwssd sum straight into 32 bits, so every integer format multiplies at full
// rate, and 16-bit activations cost exactly two digits.
#include "cpu/tiers/avx512.h"
#include "cpu/tiers/x86_matmul.h"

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
        return tall && has_spare_adders() ? FORM_WINOGRAD : FORM_SHORTS;
    }
    return precision == NIB_FAST && element != NIB_ELEMENT_F16 && has_quick_pairs() ? FORM_BF16
                                                                                    : FORM_FLOATS;
}

// Integer segments are short, so their totals stay in registers too, where crossing leaves room.
INLINE int tile_rows(enum form form, bool widened) {
    if (form == FORM_WINOGRAD) return 9;
    return !is_float_form(form) ? 6 / digits_of(form) : widened ? 7 : 10;
}

INLINE int streams_for(enum form form, int rows) {
    (void)form, (void)rows;
    return 1;
}

// Most elements decode in the gaps between multiplies, but shuffles take a multiplier's port.
INLINE bool widens(int element, enum form form, int64_t rows, bool zeros) {
    bool shuffles =
        element == NIB_ELEMENT_E2M1 || (element == NIB_ELEMENT_E4M3 && form == FORM_BF16);
    return (shuffles || zeros) && rows > WIDENING_ROWS;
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

#include "cpu/matmul/kernels/table.h"
