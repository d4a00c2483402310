// What a tier transposes at a time: a square of entries whose rows are one cache line each.
#ifndef NIB_CPU_SHUFFLE_TRANSPOSE_H
#define NIB_CPU_SHUFFLE_TRANSPOSE_H

#include "cpu/lookahead.h"
#include "runtime/transpose.h"

enum { TILE_BYTES = 64, TILE_WORDS = TILE_BYTES / 4, MOST_TILE_SIDE = 2 * TILE_BYTES };

static inline int entry_bits(enum transposing kind) {
    return kind == TRANSPOSE_WORDS    ? 32
           : kind == TRANSPOSE_HALVES ? 16
           : kind == TRANSPOSE_BYTES  ? 8
                                      : 4;
}

// One side of a tile. As each row is moved, a line is prefetched for a later one.
struct tile_side {
    uint8_t *data;
    int64_t row_bytes;
    struct lookahead ahead;
};

#endif
