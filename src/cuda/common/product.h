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

struct slot_source {
    nib_routing routing;
    int experts;
    const int32_t *expert_map; // may be NULL
    int64_t global_experts;
};

INLINE int expert_of(const slot_source &source, int64_t slot) {
    return (int)local_expert(source.routing.ids[slot], source.experts, source.expert_map,
                             source.global_experts);
}

// The rows of a product. With `batches` they are slots in order of expert, and with only a `source`
// they are slots in their own order. With neither, they all meet expert 0.
struct row_list {
    int count, tile;
    int batch_count;
    const batch *batches;
    const int32_t *slots;
    slot_source source;
    bool has_skipped; // whether skipped slots have batches too
};

ANYWHERE bool is_routed(const row_list &rows) { return rows.source.routing.ids != nullptr; }

INLINE int slot_of(const row_list &rows, int row) { return rows.slots ? rows.slots[row] : row; }

INLINE int expert_of(const row_list &rows, int row) {
    return is_routed(rows) ? expert_of(rows.source, slot_of(rows, row)) : 0;
}

// A matrix with a row for each row of a list, or else for every `slots_per_row` slots.
struct operand {
    nib_matrix matrix;
    int slots_per_row;
};

INLINE int row_in(const operand &operand, const row_list &rows, int row) {
    return operand.slots_per_row ? slot_of(rows, row) / operand.slots_per_row : row;
}

struct tile_job {
    packed weight;
    row_list rows;
    operand x; // by position, in whole, aligned runs of 16 bytes; zeros follow its columns
    operand y;
    nib_matrix bias;          // its data may be NULL
    const float *row_factors; // multiply the sums; may be NULL
    struct gating gate;       // if `gated`, y gets the activations of gates and ups
    bool gated;
    bool rows_are_settled; // an earlier product has waited for the routing
    bool only_unfit;       // leave a tile alone if all its outputs fit f16
    words4 *partial_sums;  // may be NULL, and then K is not split

    // Filled in by the family that multiplies.
    int output_tiles, split_steps, stage_headers;
    uint32_t *arrivals;
};

typedef void tile_kernel(tile_job job);

static inline tile_job job_for(const product &call, row_list rows, operand x, operand y,
                               words4 *partial_sums) {
    return {.weight = packed_of(call.weight, x.matrix.dtype),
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
static inline bool needs_rearranging(const packed &weight, const nib_matrix &x) {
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

// A block's share of a product's output.
struct tile_shape {
    const char *name; // NULL past a family's last
    int rows;
    bool reads_slots; // of x where they lie; otherwise they are gathered first
    bool reads_steps; // of x whole, so that it must have a column for each position
    bool finds_slots; // of an expert, in an unsorted list
};

// The tile kernels of one generation of GPUs, each of which has a folder beside this one. They all
// read the same packed weight, through the same decoders.
struct kernel_family {
    const char *name;
    int least_capability, most_capability;
    bool launches_early;
    int64_t cublas_rows; // the fewest that are better expanded for cuBLASLt
    tile_shape (*tile_at)(size_t tile);
    // For `rows_each` rows of each of so many experts. A weight that has a tile also has those
    // before it.
    int (*choose_tile)(const gpu *state, const packed &weight, nib_dtype dtype, int64_t rows_each,
                       int64_t experts);
    // Enough for any product with up to this many rows.
    words4 *(*take_partial_sums)(const gpu *state, arena *space, const packed &weight,
                                 int64_t rows);
    bool (*can_gate)(const packed &weight, const struct gating &gate);
    void (*multiply)(queue &work, tile_job job);
};

static inline bool needs_gathering(tile_shape tile, const packed &weight, const operand &x) {
    return needs_rearranging(weight, x.matrix) || (x.slots_per_row && !tile.reads_slots) ||
           (tile.reads_steps && x.matrix.columns % STEP);
}

// A weight that is one strip is expanded into the cache, which pays at half as many rows.
static inline bool is_for_cublas(const gpu *state, const packed &weight, int64_t rows) {
    bool is_one_strip = strip_panels(state, weight) == weight.panels;
    return state->cublas &&
           rows >= tuned(state->tuning.cublas_rows, state->family->cublas_rows >> is_one_strip);
}

static inline row_list dense_rows(const gpu *state, const packed &weight, nib_dtype dtype,
                                  int count) {
    int tile = state->family->choose_tile(state, weight, dtype, count, 1);
    return {count, tile, (int)divide_up(count, state->family->tile_at(tile).rows)};
}

// For a kernel that waits for the earlier launch itself.
static inline launch_shape early(const queue &work, launch_shape shape) {
    shape.early = work.gpu->family->launches_early;
    return shape;
}

extern "C" {
const kernel_family *nib_cuda_sm80_family();
const kernel_family *nib_cuda_sm90_family();

// Checks what only a GPU asks of a product, and restarts a measured arena on the scratch.
nib_status nib_cuda_begin_product(nib_context *context, const nib_matrix *x, arena *space);

// Returns `x` if a tile can read it as it is, and otherwise a copy by position in `room`.
operand nib_cuda_gather(queue &work, const packed &weight, row_list rows, operand x,
                        nib_matrix room);

// Empty unless a dense product of this many rows is for cuBLASLt.
strip_space nib_cuda_take_strip(const gpu *state, arena *space, const packed &weight, int64_t rows);

// Through cuBLASLt if there is a strip and the job suits it, and otherwise by tiles.
void nib_cuda_multiply(queue &work, const tile_job &job, strip_space space);
}

#endif
