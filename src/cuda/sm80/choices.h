// The tiles of the mma kernels, and how one is chosen. The rules come from a sweep on an H100.
#ifndef NIB_CUDA_SM80_CHOICES_H
#define NIB_CUDA_SM80_CHOICES_H

#include "cuda/common/product.h"

// A block's share of the output. Each warp takes all its rows, and panels of its own.
struct tile {
    const char *name;
    int rows, warps, panels; // panels per warp
    int blocks;              // that should fit in a multiprocessor
    int64_t least_rows;      // per expert, for it to be chosen over those before it
};

static constexpr tile TILE[] = {
    // clang-format off
    //         rows warps panels blocks least_rows
    {"8x64",   8,   4,    1,     4,     0},
    {"16x128", 16,  8,    1,     2,     9},
    {"32x128", 32,  4,    2,     3,     17},
    {"64x128", 64,  4,    2,     2,     33},
    {"64x256", 64,  4,    4,     2,     129},
    // clang-format on
};

constexpr int TILES = COUNT(TILE);
constexpr int STAGES = 3;      // of activations in shared memory
constexpr int STAGE_LOADS = 4; // of 16 bytes of codes that a lane has in flight: 32 KB for 16 warps

// From here, bf16 weights are scaled before the mma instead of after it.
constexpr int FOLDING_ROWS = 32;

constexpr int LEAST_SPLIT_STEPS = 8;
constexpr int CUBLAS_ROWS = 512;

// Four panels leave no registers for longer codes, or for the second set of sums that scaling
// needs.
static constexpr bool has_tile(int tile, int codec, nib_dtype dtype) {
    bool folds = dtype == NIB_BF16 || CODEC[codec].scale == NIB_SCALE_E4M3;
    bool is_plain = !looks_up(CODEC[codec].element) && !CODEC[codec].offsets;
    return TILE[tile].panels < 4 || (CODEC[codec].bits == 4 && is_plain && folds);
}

static constexpr int outputs_of(int tile) { return TILE[tile].warps * TILE[tile].panels * PANEL; }

static constexpr int stage_steps(int tile, int codec) {
    // Two sets of sums for 32 rows or more leave no registers for a second step of sub-blocks.
    if (CODEC[codec].sub_span && TILE[tile].rows >= 32) return 1;
    int loads_per_step = TILE[tile].panels * ((CODEC[codec].bits + 2) / 4);
    return loads_per_step < STAGE_LOADS ? STAGE_LOADS / loads_per_step : 1;
}

// Rows in shared memory are padded by 16 bytes, which spreads them over the banks.
static constexpr int stage_row_bytes(int tile, int codec) {
    return stage_steps(tile, codec) * STEP * 2 + 16;
}

static constexpr int sums_row_bytes(int tile) { return outputs_of(tile) * 4 + 16; }

// A tile that leaves over half of the device idle gives way to a lower one, which costs less than
// joining more splits.
static inline bool gives_few_blocks(const gpu *state, const packed &weight, int tile,
                                    int64_t rows_each, int64_t experts) {
    int64_t blocks =
        experts * divide_up(rows_each, TILE[tile].rows) * divide_up(weight.rows, outputs_of(tile));
    return 20 * blocks < 9 * state->traits.multiprocessors;
}

static inline int choose_tile(const gpu *state, const packed &weight, nib_dtype dtype,
                              int64_t rows_each, int64_t experts) {
    int tile = TILES - 1;
    while (TILE[tile].least_rows > rows_each) tile--;
    while (tile > 1 && gives_few_blocks(state, weight, tile, rows_each, experts)) tile--;
    if (state->forced_tile >= 0) tile = state->forced_tile;
    while (!has_tile(tile, weight.codec, dtype)) tile--;
    return tile;
}

static inline int64_t most_splits(const gpu *state, const packed &weight) {
    if (state->tuning.splits) return smaller(state->tuning.splits, weight.steps);
    return larger(smaller(MOST_SPLITS, weight.steps / LEAST_SPLIT_STEPS), 1);
}

// K is split until there are this many blocks, which fill the device once.
static inline int64_t most_split_blocks(const gpu *state, int tile) {
    int64_t resident = (int64_t)state->traits.multiprocessors * TILE[tile].blocks;
    return smaller(resident, ARRIVALS) * tuned(state->tuning.splits, 1);
}

static inline int64_t choose_splits(const gpu *state, const packed &weight, int tile,
                                    int64_t blocks) {
    if (blocks > ARRIVALS) return 1;
    return larger(smaller(most_split_blocks(state, tile) / blocks, most_splits(state, weight)), 1);
}

extern "C" {
tile_kernel *nib_cuda_f16_kernel(int codec, int tile);
tile_kernel *nib_cuda_bf16_kernel(int codec, int tile);
}

#endif
