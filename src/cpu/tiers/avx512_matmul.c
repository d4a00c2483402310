// AVX-512 with VNNI, VBMI and GFNI: Ice Lake, Zen 4 and later.
//
// vpdpbusd and vpdpwssd sum straight into 32 bits, so every integer format multiplies at full
// rate, and 16-bit activations cost exactly two digits.
#include "cpu/tiers/avx512.h"
#include "cpu/tiers/x86_matmul.h"

enum { SUM_REGISTERS = 28, FOLDS_SCALES = true, FAST_SEGMENT_UNITS = 8, CHUNK_BYTES = 256 << 10 };

enum {
    TALLEST_TILE = 10,
    TALLEST_DECODING_TILE = 6,
    FORMS_TAKEN = (1 << FORMS) - 1 - (1 << FORM_DIGITS)
};

// No shorter batch repays widening: by a pass of its own, or else by the first tile.
enum { WIDENING_ROWS = 64, WIDENING_TILE_ROWS = 15 };

// Zen multiplies bf16 pairs at twice the rate of f32. Intel's cores gain nothing from it.
INLINE bool has_quick_pairs(void) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}

// Zen has two vector adders beside its two multipliers. Intel's cores do both on the same two
// ports.
INLINE bool has_spare_adders(void) { return __builtin_cpu_is("amd"); }

// Whether an element decodes with a shift and a mask at most.
INLINE bool is_plain_integer(int element) {
    return element == NIB_ELEMENT_INT4 || element == NIB_ELEMENT_INT8;
}

// Whether its codes leave room for an activation in the same byte.
INLINE bool is_narrow(int element) { return is_integer(element) && element_bits(element) <= 5; }

INLINE enum form form_for(int element, nib_precision precision, int64_t rows) {
    if (has_integer_values(element)) {
        if (precision == NIB_FAST)
            return is_narrow(element) && rows > WIDENING_TILE_ROWS && has_spare_adders()
                       ? FORM_WINOGRAD_BYTES
                       : FORM_BYTES;
        // Other decoding leaves no room for Winograd's sums, until the weights are widened.
        bool tall = rows > (is_plain_integer(element) ? 6 : WIDENING_ROWS);
        return tall && has_spare_adders() ? FORM_WINOGRAD : FORM_SHORTS;
    }
    bool is_exact_as_bf16 = element == NIB_ELEMENT_E4M3 || is_bf16(element);
    return precision == NIB_FAST && is_exact_as_bf16 && has_quick_pairs() ? FORM_BF16 : FORM_FLOATS;
}

// Integer segments are short, so their totals stay in registers too, but for Winograd's.
INLINE int tile_rows(enum form form, bool widened) {
    if (form == FORM_WINOGRAD) return 9;
    return !is_float_form(form) ? 6 / digits_of(form) : widened ? 7 : 10;
}

// A sum of floats waits on itself, so a single row needs more of them than one panel has.
INLINE int streams_for(enum form form, int rows) {
    return form == FORM_FLOATS && rows == 1 ? 2 : 1;
}

// Most elements decode in the gaps between multiplies, but shuffles take a multiplier's port.
INLINE bool widens(int source, enum form form, int64_t rows, bool zeros) {
    int element = without_sub_blocks(source);
    bool has_costly_integers = is_integer(element) && (source != element || high_bits_of(element));
    if (form == FORM_WINOGRAD_BYTES || (form == FORM_BYTES && has_costly_integers))
        return rows > WIDENING_TILE_ROWS;
    if (form == FORM_FLOATS && element == NIB_ELEMENT_E4M3)
        return rows > WIDENING_ROWS / 2 && !has_spare_adders();
    bool shuffles = (has_integer_values(element) && !is_plain_integer(element)) ||
                    has_table(element) || (form == FORM_BF16 && !is_bf16(element));
    return (shuffles || zeros || source != element) && rows > WIDENING_ROWS;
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

// GFNI multiplies each byte by a matrix of bits, whose last row gives the lowest bit. So one
// instruction both shifts and masks, which spares Intel's two ports an operation.
#define TRANSFORM_BYTES(bytes, matrix, flipped)                                                    \
    (vint) _mm512_gf2p8affine_epi64_epi8((__m512i)(bytes), _mm512_set1_epi64((long long)(matrix)), \
                                         flipped)

INLINE vint transformed_part(vint bytes, int bits, int part) {
    if (part == 0) return bytes & ((1 << bits) - 1) * 0x01010101;
    return TRANSFORM_BYTES(
        bytes, (bits == 4 ? 0x0102040800000000U : 0x0102000000000000U) << bits * part, 0);
}
#define part_of_bytes transformed_part

// This comes first, since it also overrides a step of preparing.
#include "cpu/tiers/overrides/winograd.h"

#include "cpu/tiers/overrides/bf16_pairs.h"
#include "cpu/tiers/overrides/widening_tile.h"

const struct tier nib_tier_avx512 = {.name = "avx512",
                                     SHARED_ENTRIES BF16_PAIRS_ENTRIES WINOGRAD_ENTRIES
                                         WINOGRAD_BYTES_ENTRIES WIDENING_TILE_ENTRIES};
