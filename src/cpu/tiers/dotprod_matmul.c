// NEON with dot products: Graviton 2, Apple M1, Cortex-A55 and later.
#include "cpu/tiers/neon_matmul.h"

enum { TALLEST_TILE = 10, TALLEST_DECODING_TILE = 8 };

// Beside the sums lie four steps of weights, and what decoding them takes.
INLINE int tile_rows(enum form form, bool widened) { return (widened ? 10 : 8) / digits_of(form); }

#include "cpu/matmul/kernels/table.h"

const struct tier nib_tier_dotprod = {.name = "dotprod", SHARED_ENTRIES};
