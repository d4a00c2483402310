// The kernels that move entries without changing them.
#ifndef NIB_CPU_SHUFFLE_JOBS_H
#define NIB_CPU_SHUFFLE_JOBS_H

#include "cpu/lookahead.h"
#include "cpu/shuffle/shuffle.h"
#include "runtime/transpose.h"

// What a tier transposes at a time: a square of entries whose rows are one cache line each.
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

struct shuffle_kernels {
    const struct shuffle *shuffles; // for layouts, from the shortest
    void (*gather_inputs)(int bits, uint8_t *to, const uint8_t *from, const int32_t *order,
                          int64_t inputs);
    void (*transpose_tile)(enum transposing kind, const struct tile_side *to,
                           const struct tile_side *from);
};

#endif
