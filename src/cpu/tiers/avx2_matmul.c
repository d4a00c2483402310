// AVX2 with FMA and F16C: Haswell, Zen and later.
//
// vpmaddubsw leaves two 16-bit sums in each lane. They may wrap on the way, but their true values
// fit: at most 32 * 8 * 127 for int4, and as much for the shorter groups of 5 and 6 bits. On
// weights that fill a byte the instruction would saturate, so those always take 16-bit multiplies.
#include "cpu/tiers/avx2.h"
#include "cpu/tiers/x86_matmul.h"

enum { SUM_REGISTERS = 8, FOLDS_SCALES = false, FAST_SEGMENT_UNITS = 4, CHUNK_BYTES = 24 << 10 };

enum {
    TALLEST_TILE = 6,
    TALLEST_DECODING_TILE = 4,
    FORMS_TAKEN = 1 << FORM_BYTES | 1 << FORM_DIGITS | 1 << FORM_SHORTS | 1 << FORM_FLOATS
};

INLINE enum form form_for(int element, nib_precision precision, int64_t rows) {
    if (!has_integer_values(element)) return FORM_FLOATS;
    if (fills_byte(element)) return FORM_SHORTS;
    if (precision == NIB_FAST) return FORM_BYTES;
    return rows == 1 ? FORM_DIGITS : FORM_SHORTS; // digits decode faster, shorts finish faster
}

INLINE int tile_rows(enum form form, bool widened) { return (widened ? 6 : 4) / digits_of(form); }

// Floats need eight sums to hide the latency of their additions.
INLINE int streams_for(enum form form, int rows) {
    return rows * digits_of(form) <= (form == FORM_FLOATS ? 2 : 1) ? 2 : 1;
}

#define SPLIT_SUMS true

INLINE vint start_bytes(vint low, vint high) { return (low & 0xFFFF) | shift_left(high, 16); }

INLINE vint weigh_halves(vint sum, vint factors) {
    return (vint)_mm256_madd_epi16((__m256i)sum, (__m256i)factors);
}

INLINE vint finish_bytes(vint sum, int16_t factor) {
    return weigh_halves(sum, (vint)_mm256_set1_epi16(factor));
}

INLINE vint dot_bytes(vint sum, vint weights, vint inputs, int word) {
    (void)word;
    sum = (vint)((vushort)sum + (vushort)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs));
    PIN(sum);
    return sum;
}

INLINE vint dot_shorts(vint sum, vint weights, vint inputs) {
    sum += (vint)_mm256_madd_epi16((__m256i)weights, (__m256i)inputs);
    PIN(sum);
    return sum;
}

#include "cpu/tiers/overrides/block_pairs.h"

const struct tier nib_tier_avx2 = {.name = "avx2", SHARED_ENTRIES BLOCK_PAIRS_ENTRIES};
