// Multiplies batches of rows by a packed weight. The dense product, the expert product and the
// fused layer are schedules over this.
#ifndef NIB_CUDA_COMMON_PRODUCT_H
#define NIB_CUDA_COMMON_PRODUCT_H

#include "cuda/common/choices.h"

// At most a tile's rows, which meet one expert. It may be empty. An expert past the last gives
// zeros.
struct batch {
    int32_t expert, first_row, rows;
};

// The rows of a product, in order of expert. Without the arrays, they all meet expert 0.
struct row_list {
    int count, tile;
    int batch_count;
    const batch *batches;
    const int32_t *experts;
};

// Row r of a list lies at slots[r] / slots_per_row, or without `slots` at r.
struct row_map {
    const int32_t *slots;
    int slots_per_row;
};

INLINE int mapped_row(row_map map, int row) {
    return map.slots ? map.slots[row] / map.slots_per_row : row;
}

struct operand {
    nib_matrix matrix;
    row_map map;
};

struct tile_job {
    packed weight;
    row_list rows;
    operand x; // by position, in whole, aligned runs of 16 bytes; zeros follow its columns
    operand y;
    nib_matrix bias;          // its data may be NULL
    const float *row_factors; // multiply the sums; may be NULL
    bool only_unfit;          // leave a tile alone if all its outputs fit f16
    words4 *partial_sums;     // may be NULL, and then K is not split

    // Filled in by the family that multiplies.
    int output_tiles, split_steps, stage_headers;
    uint32_t *arrivals;
};

typedef void tile_kernel(tile_job job);

static inline tile_job job_for(const product &call, row_list rows, operand x, operand y,
                               words4 *partial_sums) {
    return {.weight = packed_of(call.weight),
            .rows = rows,
            .x = x,
            .y = y,
            .bias = call.bias ? *call.bias : nib_matrix{},
            .partial_sums = partial_sums};
}

static inline bool has_aligned_rows(const nib_matrix &matrix) {
    return is_aligned<words4>(matrix.data) && matrix.stride * dtype_bytes(matrix.dtype) % 16 == 0;
}

// A tile counts the runs of x in 32 bits.
static inline bool needs_gathering(const packed &weight, const nib_matrix &x) {
    return (x.rows - 1) * x.stride / RUN > UINT32_MAX || weight.reordered || weight.lead ||
           weight.columns % RUN ||
           !(x.rows == 1 ? is_aligned<words4>(x.data) : has_aligned_rows(x));
}

// Room for rows by position. The caller sets their dtype.
static inline nib_matrix take_rows(arena *space, const packed &weight, int64_t rows) {
    int64_t positions = positions_of(weight);
    return {take(space, rows * positions, 2), NIB_F16, rows, positions, positions};
}

// Where cuBLASLt's weights are expanded.
struct strip_space {
    void *weights, *workspace;
    size_t workspace_bytes;
};

// The tile kernels of one generation of GPUs, each of which has a folder beside this one. They all
// read the same packed weight, through the same decoders.
struct kernel_family {
    const char *(*tile_name)(size_t tile); // NULL past the last
    int (*tile_rows)(int tile);
    // `rows_each` is per expert. A weight that has a tile also has those before it.
    int (*choose_tile)(const gpu *state, const packed &weight, nib_dtype dtype, int64_t rows_each);
    // Enough for any product with up to this many rows.
    words4 *(*take_partial_sums)(const gpu *state, arena *space, const packed &weight,
                                 int64_t rows);
    void (*multiply)(queue &work, tile_job job);
};

extern "C" {
const kernel_family *nib_cuda_sm80_family();

// Checks what only a GPU asks of a product, and restarts a measured arena on the scratch.
nib_status nib_cuda_begin_product(nib_context *context, const nib_matrix *x, arena *space);

// Returns `x` if a tile can read it as it is, and otherwise a copy by position in `room`.
operand nib_cuda_gather(queue &work, const packed &weight, row_list rows, operand x,
                        nib_matrix room);

// For a dense product. False if the tiles must do it after all.
bool nib_cuda_multiply_expanded(queue &work, const tile_job &job, strip_space space);
}

#endif
