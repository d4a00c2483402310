// Carries out a permutation on the CPU, a block at a time. A block is some whole tiles of both
// sides, and one network moves it. Blocks at the edges go through a padded copy.
#ifndef NIB_LAYOUTS_PERMUTE_H
#define NIB_LAYOUTS_PERMUTE_H

#include "cpu/tier.h"
#include "layouts/network.h"
#include "layouts/tiling.h"
#include "runtime/context.h"

// One side of a block.
struct footprint {
    struct offsets direct, staged;
    struct side stage;              // the block alone, compact
    int64_t block_step, strip_step; // in bytes

    // Moving a strip's block i prefetches these lines, from ahead + i * ahead_step in the strip.
    int64_t ahead, ahead_step;
    int lines_per_round;
    int64_t lines[MOST_BLOCK_BYTES / 16];
};

struct route {
    const struct network *network;
    struct place block;
    int rounds, axis; // blocks follow one another along the axis, in strips
    struct footprint from, to;
};

// The route serves any permutation with the same tilings, entries and line_bytes.
void nib_plan_route(const struct tier *tier, const struct permutation *permutation,
                    struct route *route);

// Moves the first expert, on the calling thread.
void nib_follow_route(const struct route *route, const struct permutation *permutation);

// Takes no scratch, and cannot fail.
nib_status nib_cpu_permute(nib_context *context, const struct permutation *permutation);

// The same for the first expert of 4-bit or 8-bit codes, with column k of `to` taken from column
// order[k]. Both sides have the same columns.
size_t nib_reorder_scratch(const nib_context *context, const struct side *to);
void nib_reorder_columns(const nib_context *context, const struct permutation *permutation,
                         const int32_t *order, uint8_t *scratch);

// Fails unless `order` is a permutation.
nib_status nib_invert_order(nib_context *context, const int32_t *order, int64_t count,
                            int32_t *inverse);

#endif
