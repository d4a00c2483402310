// The vocabulary in plain C, which also defines what each word means. The optional words are in
// kernels/: split sums in decode.h and twins.h, bf16 pairs in decode.h, and matrices.h.
#define LANES 4
#include "cpu/kernels/vectors.h"

#include <math.h>

#define TIER nib_tier_portable
#define TIER_NAME "portable"

enum {
    SUM_REGISTERS = 8,      // the vector registers that a tile may fill with sums
    INPUT_WORDS = 1,        // of activations in one load: 1, broadcast, or LANES
    SIGNED_DOTS = false,    // whether dot_bytes reads its weights as signed
    FAST_SEGMENT_UNITS = 4, // the longest sum of 8-bit products, in units
    FOLDS_SCALES = false,   // see folds_scales(); it needs 32-bit sums and one stream
    CHUNK_BYTES = 16 << 10  // how much of a panel all the tiles of a batch share at a time
};

// What form_for() and tile_rows() can return. No other kernel is compiled.
enum { TALLEST_TILE = 4, FORMS_TAKEN = 1 << FORM_BYTES | 1 << FORM_SHORTS | 1 << FORM_FLOATS };

// The form of a batch. For `fast` it must not depend on `rows`, since it decides the bits.
INLINE enum form form_for(int element, nib_precision precision, int64_t rows) {
    (void)rows;
    if (!has_integer_values(element)) return FORM_FLOATS;
    return precision == NIB_FAST ? FORM_BYTES : FORM_SHORTS;
}

// The tallest tile, over weights that it decodes as it goes or that were decoded ahead.
INLINE int tile_rows(enum form form, bool widened) { return (widened ? 4 : 2) / digits_of(form); }

// How many panels a tile reads at once: 1 for any height that a batch of two tiles can have.
INLINE int streams_for(enum form form, int rows) {
    (void)form, (void)rows;
    return 1;
}

// Whether a batch has enough rows to repay decoding ahead: half a widened tile, at least. `zeros`
// is what absorbs_zeros() says.
INLINE bool widens(int element, enum form form, int64_t rows, bool zeros) {
    (void)zeros, (void)element;
    return rows > tile_rows(form, false);
}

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

#include "format/codecs.h"

INLINE vfloat load_f16(const void *p) { return decode_f16(widen_halves(p)); }
INLINE void store_f16(void *p, vfloat v) { store_halves(p, encode_f16(v)); }

// The first or second LANES of the f16 values that fill a vector.
INLINE vfloat f16_half_to_floats(vint v, int half) {
    return load_f16((const uint8_t *)&v + half * VECTOR / 2);
}

// Replaces each byte by the entry of a 16-byte table that its low or high nibble names.
INLINE vint look_up_nibbles(const uint8_t *table, vint bytes, int high) {
    vubyte entries = (vubyte)nibbles_of(bytes, high);
    for (int i = 0; i < VECTOR; i++) entries[i] = table[entries[i]];
    return (vint)entries;
}

// In this and dot_bytes, `word` chooses among the INPUT_WORDS that were loaded together.
INLINE vint dot_floats(vint sum, vint weights, vint inputs, int word) {
    (void)word;
    return as_int(fused(as_float(weights), as_float(inputs), as_float(sum)));
}

// Adds to each lane the products of its two pairs of signed 16-bit integers.
INLINE vint dot_shorts(vint sum, vint weights, vint inputs) {
    return sum + (shift_left(weights, 16) >> 16) * (shift_left(inputs, 16) >> 16) +
           (weights >> 16) * (inputs >> 16);
}

// Adds to each lane the products of its four weights and the four signed inputs of a word.
INLINE vint dot_bytes(vint sum, vint weights, vint inputs, int word) {
    (void)word;
    vshort low = (vshort)((vushort)weights & 0xFF) * ((vshort)((vushort)inputs << 8) >> 8);
    vshort high = (vshort)((vushort)weights >> 8) * ((vshort)inputs >> 8);
    return sum + (shift_left((vint)low, 16) >> 16) + ((vint)low >> 16) +
           (shift_left((vint)high, 16) >> 16) + ((vint)high >> 16);
}

#include "cpu/kernels/table.h"
