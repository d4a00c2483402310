// The launch choices that hold for every family of kernels.
#ifndef NIB_CUDA_COMMON_CHOICES_H
#define NIB_CUDA_COMMON_CHOICES_H

#include "cuda/common/weight.h"

constexpr int MOST_SPLITS = 16;

constexpr int STRIP_BYTES = 32 << 20; // of expanded weights, which then stay in L2
constexpr int STRIP_MULTIPLE = 256;   // outputs
constexpr int CUBLAS_WORKSPACE_BYTES = 32 << 20;

constexpr int GATHERED_BYTES = 128 << 20;
constexpr int CHUNK_ROWS = 1 << 18;
constexpr int CHUNK_SLOTS = 1 << 14;

// Up to here, each block looks through all slots sooner than a launch could sort them.
constexpr int UNSORTED_SLOTS = 64;

static inline int64_t tuned(int64_t forced, int64_t usual) { return forced ? forced : usual; }

// Routing is uneven, so a tile is chosen for half as many rows again as an expert has on average.
static inline int64_t expected_rows(int64_t tokens, int64_t top_k, int64_t experts) {
    return smaller(divide_up(3 * tokens * top_k, 2 * experts), tokens);
}

static inline int64_t strip_panels(const gpu *state, const packed &weight) {
    int64_t outputs = STRIP_BYTES / (2 * positions_of(weight));
    if (outputs > STRIP_MULTIPLE) outputs -= outputs % STRIP_MULTIPLE;
    outputs = tuned(state->tuning.strip_outputs, outputs);
    return smaller(larger(outputs / PANEL, 1), weight.panels);
}

static inline int64_t chunk_rows(const gpu *state, const packed &weight, bool gathered) {
    int64_t usual = gathered ? GATHERED_BYTES / (2 * positions_of(weight)) : (int64_t)CHUNK_ROWS;
    return smaller(tuned(state->tuning.chunk_rows, larger(usual, 1)), CHUNK_ROWS);
}

static inline int64_t chunk_tokens(const gpu *state, int64_t tokens, int64_t top_k) {
    int64_t slots = smaller(tuned(state->tuning.chunk_rows, CHUNK_SLOTS), CHUNK_ROWS);
    return smaller(tokens, larger(slots / top_k, 1));
}

#endif
