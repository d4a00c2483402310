// Hopper's tiles, and how one is chosen and launched.
#ifndef NIB_CUDA_SM90_CHOICES_H
#define NIB_CUDA_SM90_CHOICES_H

#include "cuda/sm90/shapes.h"

struct tile {
    const char *name;
    int rows, outputs;
    kernel_index kernel;
};

static constexpr tile TILE[] = {
    {"8x32 sm90", 8, 32, ONE_OCTET},       {"16x32 sm90", 16, 32, TWO_OCTETS},
    {"16x64 sm90", 16, 64, LOW_TILE},      {"16x128 sm90", 16, 128, LOW_TILE},
    {"32x64 sm90", 32, 64, LOW_TILE},      {"32x128 sm90", 32, 128, LOW_TILE},
    {"64x64 sm90", 64, 64, LOW_TILE},      {"64x128 sm90", 64, 128, LOW_TILE},
    {"64x256 sm90", 64, 256, WIDE_TILE},   {"128x64 sm90", 128, 64, HIGH_TILE},
    {"128x128 sm90", 128, 128, HIGH_TILE}, {"128x256 sm90", 128, 256, WIDE_TILE},
};

constexpr int MOST_CLUSTER = 8;
constexpr int BAND = 8;

struct launch_choice {
    int slices, splits; // of K: among a block's warps, and among a cluster's blocks
    int blocks_each;    // that share a multiprocessor's shared memory
    bool fills;         // the grid with idle blocks, up to one for each multiprocessor
    bool halves_tail;
};

static inline int choose_tile(const gpu *state, const packed &, nib_dtype, int64_t rows_each,
                              int64_t) {
    if (state->forced_tile >= 0) return state->forced_tile;
    return rows_each <= 8    ? 0
           : rows_each <= 16 ? 3
           : rows_each <= 32 ? 5
           : rows_each <= 64 ? 7
                             : 11;
}

static inline launch_choice choose_launch(const gpu *state, const tile_job &, const tile &shape) {
    bool few = has_few_rows(shape.kernel);
    return {few                   ? 8
            : shape.outputs == 64 ? 2
                                  : 1,
            (int)tuned(state->tuning.splits, 1), few ? 2 : 1, few, true};
}

#endif
