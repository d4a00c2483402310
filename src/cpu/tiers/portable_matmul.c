// The portable tier's tiles and dot products, which also define what each choice and word means.
#include "cpu/tiers/portable.h"
#include "cpu/tiers/tier.h"

enum {
    SUM_REGISTERS = 8,      // the vector registers that a tile may fill with sums
    INPUT_WORDS = 1,        // of activations in one load: 1, broadcast, or LANES
    SIGNED_DOTS = false,    // whether dot_bytes reads its weights as signed
    FAST_SEGMENT_UNITS = 4, // the longest sum of 8-bit products, in units
    FOLDS_SCALES = false,   // see folds_scales(); it needs 32-bit sums and one stream
    CHUNK_BYTES = 16 << 10  // how much of a panel all the tiles of a batch share at a time
};

// What form_for() and tile_rows() can return. No other kernel is compiled. The second is for plain
// tiles that decode integers as they go, and counts rows of digits.
enum {
    TALLEST_TILE = 4,
    TALLEST_DECODING_TILE = 2,
    FORMS_TAKEN = 1 << FORM_BYTES | 1 << FORM_SHORTS | 1 << FORM_FLOATS
};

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
INLINE bool widens(int source, enum form form, int64_t rows, bool zeros) {
    (void)zeros, (void)source;
    return rows > tile_rows(form, false);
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

// A unit is so much code here that its loop costs nothing.
#define TILE_UNROLLS(...) false
#include "cpu/matmul/kernels/table.h"

const struct tier nib_tier_portable = {.name = "portable", SHARED_ENTRIES};
