// The shapes of Hopper's kernels, which their launches must know too.
#ifndef NIB_CUDA_SM90_SHAPES_H
#define NIB_CUDA_SM90_SHAPES_H

#include "cuda/sm90/job.h"

// Each is compiled for every format. A launch may use fewer rows and warps.
enum kernel_index { ONE_OCTET, TWO_OCTETS, LOW_TILE, HIGH_TILE, WIDE_TILE, KERNELS };

struct kernel_shape {
    int rows, panels;         // for each warp
    int consumers, producers; // warps
    int blocks;               // that its registers let a multiprocessor hold
};

static constexpr kernel_shape KERNEL_SHAPE[KERNELS] = {
    {8, 2, 8, 1, 2},
    {16, 2, 8, 1, 2},
    {64, 1, 16, 1, 1},
    {128, 1, 8, 1, 1},
    {128, 2, 8, WARPGROUP_WARPS, 1}, // whose producers give their registers to the consumers
};

constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;

static constexpr bool has_few_rows(int kernel) { return kernel <= TWO_OCTETS; }

static constexpr int threads_of(int kernel) {
    return (KERNEL_SHAPE[kernel].consumers + KERNEL_SHAPE[kernel].producers) * WARP;
}

// Of each stage, for a warp.
static constexpr int own_steps(int kernel, int codec) {
    // These two kernels have the fewest registers to spare, and two steps of these codecs spill.
    bool is_mxfp8 = CODEC[codec].bits == 8 && CODEC[codec].span;
    if (kernel == LOW_TILE && (is_mxfp8 || has_table(CODEC[codec].element))) return 1;
    if ((kernel == LOW_TILE || kernel == TWO_OCTETS) && takes_any_zero(CODEC[codec])) return 1;
    // A tile has few registers to spare, and these codecs need four or five more.
    bool is_tight = !has_few_rows(kernel) &&
                    (CODEC[codec].scale == NIB_SCALE_F16 || has_table(CODEC[codec].element));
    int words = CODEC[codec].bits + (is_tight ? 4 + has_codebook(CODEC[codec].element) : 0);
    return KERNEL_SHAPE[kernel].panels * words <= 8 ? 2 : 1;
}

constexpr int ROW_BYTES = STEP * 2;
constexpr int MAP_WORD_BYTES = 8;
constexpr int MOST_STAGES = 16, BARRIER_BYTES = 2 * MOST_STAGES * sizeof(barrier);

// A few rows lie apart by 16 bytes more than their length, which spreads them over the banks.
ANYWHERE int row_pitch(int stage_steps) { return stage_steps * ROW_BYTES + 16; }

// They follow the barriers.
struct listed_rows {
    const uint8_t *sources[2 * OCTET]; // in x
    int32_t rows[2 * OCTET];           // in the product's list
};

extern "C" {
ring_kernel *nib_cuda_sm90_f16_kernel(int codec, int kernel);
ring_kernel *nib_cuda_sm90_bf16_kernel(int codec, int kernel);
}

#endif
