// NEON with 8-bit matrix multiplies: Graviton 3, Apple M2, Cortex-A510 and later.
#include "cpu/tiers/neon_matmul.h"

enum { TALLEST_TILE = 12, TALLEST_DECODING_TILE = 8 };

// smmla needs only two steps of weights at a time, which leaves room for a taller tile.
INLINE int tile_rows(enum form form, bool widened) {
    return (!widened ? 8 : is_float_form(form) ? 10 : 12) / digits_of(form);
}

#include "cpu/tiers/overrides/matrices.h"

const struct tier nib_tier_i8mm = {.name = "i8mm", SHARED_ENTRIES MATRICES_ENTRIES};
