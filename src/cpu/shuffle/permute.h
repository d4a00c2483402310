// Carries out a permutation on the CPU, a block at a time. A block is some whole tiles of both
// sides, and one shuffle moves it. Blocks at the edges go through a padded copy.
#ifndef NIB_CPU_SHUFFLE_PERMUTE_H
#define NIB_CPU_SHUFFLE_PERMUTE_H

#include "cpu/cpu.h"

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

struct shuffle_plan {
    const struct shuffle *shuffle;
    struct place block;
    int rounds, axis; // blocks follow one another along the axis, in strips
    struct footprint from, to;
};

// The plan serves any permutation with the same tilings, entries and line_bytes.
void nib_plan_shuffle(const struct tier *tier, const struct permutation *permutation,
                      struct shuffle_plan *plan);

// Moves the first expert, on the calling thread.
void nib_run_shuffle(const struct shuffle_plan *plan, const struct permutation *permutation);

#endif
