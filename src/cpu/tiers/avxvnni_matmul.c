// AVX-VNNI: Alder Lake, Zen 5 and later. AVX2's vectors, with dot products that sum into 32 bits.
#include "cpu/tiers/avx2.h"
#include "cpu/tiers/x86_matmul.h"

enum { SUM_REGISTERS = 8, FOLDS_SCALES = false, FAST_SEGMENT_UNITS = 8, CHUNK_BYTES = 24 << 10 };

enum {
    TALLEST_TILE = 6,
    TALLEST_DECODING_TILE = 4,
    FORMS_TAKEN = 1 << FORM_BYTES | 1 << FORM_SHORTS | 1 << FORM_FLOATS
};

INLINE enum form form_for(int element, nib_precision precision, int64_t rows) {
    (void)rows;
    if (!has_integer_values(element)) return FORM_FLOATS;
    return precision == NIB_FAST ? FORM_BYTES : FORM_SHORTS;
}

INLINE int tile_rows(enum form form, bool widened) { return (void)form, widened ? 6 : 4; }

INLINE int streams_for(enum form form, int rows) {
    (void)form;
    return rows == 1 ? 2 : 1;
}

INLINE vint dot_bytes(vint sum, vint weights, vint inputs, int word) {
    (void)word;
    ACCUMULATE("%{vex%} vpdpbusd", sum, weights, inputs,
               _mm256_dpbusd_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs));
    return sum;
}

INLINE vint dot_shorts(vint sum, vint weights, vint inputs) {
    ACCUMULATE("%{vex%} vpdpwssd", sum, weights, inputs,
               _mm256_dpwssd_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs));
    return sum;
}

#include "cpu/matmul/kernels/table.h"

const struct tier nib_tier_avxvnni = {.name = "avxvnni", SHARED_ENTRIES};
