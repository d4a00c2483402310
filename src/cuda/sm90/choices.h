// Hopper's tiles, and how one is chosen and K is split.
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

// What a block costs, in nanoseconds. These are estimates, which no sweep on a card has fitted yet.
constexpr float MULTIPLIES_PER_NS = 3000, CACHED_BYTES_PER_NS = 45, STEP_DECODING_NS = 1.3f;
constexpr float START_NS = 1500, CLUSTER_NS = 1000, PART_BYTES_PER_NS = 40;

// For `batches` of `rows` each. Clusters of more than 2 do not all fit at once.
static inline float estimate(const gpu *state, const packed &weight, const tile &shape,
                             int64_t rows, int64_t batches, int splits) {
    int64_t blocks = batches * divide_up(weight.rows, shape.outputs) * splits;
    int64_t processors = state->traits.multiprocessors * (splits > 2 ? 7 : 8) / 8;
    int64_t height = round_up(smaller(rows, shape.rows), has_few_rows(shape.kernel) ? 1 : 16);
    int64_t bytes = height * ROW_BYTES + shape.outputs / PANEL * step_bytes(weight.bits);
    float step = fmaxf(fmaxf((float)(height * shape.outputs * STEP) / MULTIPLIES_PER_NS,
                             (float)bytes / CACHED_BYTES_PER_NS),
                       (float)shape.outputs * STEP_DECODING_NS);
    float block = (float)divide_up(weight.steps, splits) * step + START_NS;
    if (splits > 1) block += CLUSTER_NS + (float)(height * shape.outputs * 4) / PART_BYTES_PER_NS;
    return (float)divide_up(blocks, larger(processors, 1)) * block;
}

struct split_choice {
    int splits;
    float time;
};

static inline split_choice choose_splits(const gpu *state, const packed &weight, const tile &shape,
                                         int64_t rows, int64_t batches) {
    split_choice best = {1, INFINITY};
    for (int splits = 1; splits <= MOST_CLUSTER; splits *= 2) {
        float time = estimate(state, weight, shape, rows, batches, splits);
        if (time < best.time) best = {splits, time};
    }
    return best;
}

static inline int choose_tile(const gpu *state, const packed &weight, nib_dtype, int64_t rows_each,
                              int64_t experts) {
    if (state->forced_tile >= 0) return state->forced_tile;
    if (rows_each <= OCTET) return 0;
    int best = 0;
    float least = INFINITY;
    for (int t = 1; t < (int)COUNT(TILE); t++) {
        int64_t batches = experts * divide_up(rows_each, TILE[t].rows);
        float time = choose_splits(state, weight, TILE[t], rows_each, batches).time;
        if (time < least) least = time, best = t;
    }
    return best;
}

static inline int splits_for(const gpu *state, const tile_job &job, const tile &shape) {
    if (state->tuning.splits) return (int)smaller(state->tuning.splits, MOST_CLUSTER);
    return choose_splits(state, job.weight, shape, job.rows.count, job.rows.batch_count).splits;
}

#endif
