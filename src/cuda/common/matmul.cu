// The dense product.
#include "cuda/common/product.h"

constexpr int WORKSPACE_ALIGNMENT = 256;

struct matmul_scratch {
    words4 *partial_sums;
    nib_matrix gathered;
    strip_space strip;
};

// A small weight has no use for all of cuBLASLt's workspace.
strip_space nib_cuda_take_strip(const gpu *state, arena *space, const packed &weight,
                                int64_t rows) {
    if (!is_for_cublas(state, weight, rows)) return {};
    int64_t bytes = strip_panels(state, weight) * PANEL * positions_of(weight) * 2;
    int64_t workspace_bytes = smaller(bytes, CUBLAS_WORKSPACE_BYTES);
    uint8_t *taken = (uint8_t *)take(space, WORKSPACE_ALIGNMENT + bytes + workspace_bytes, 1);
    if (!taken) return {};
    taken += -(uintptr_t)taken % WORKSPACE_ALIGNMENT;
    return {taken, taken + bytes, (size_t)workspace_bytes};
}

static matmul_scratch take_scratch(const gpu *state, arena *space, const packed &weight,
                                   int64_t rows) {
    return {state->family->take_partial_sums(state, space, weight, rows),
            take_rows(space, weight, smaller(rows, chunk_rows(state, weight, true))),
            nib_cuda_take_strip(state, space, weight, rows)};
}

size_t nib_cuda_matmul_scratch(const nib_context *context, const nib_weight *weight, int64_t rows) {
    arena space = {};
    take_scratch(context->gpu, &space, packed_of(weight), rows);
    return space.used;
}

nib_status nib_cuda_matmul(nib_context *context, const product *call) {
    const gpu *state = context->gpu;
    const packed &weight = packed_of(call->weight);
    arena space = {nullptr, nib_cuda_matmul_scratch(context, call->weight, call->x.rows)};
    TRY(nib_cuda_begin_product(context, &call->x, &space));
    matmul_scratch room = take_scratch(state, &space, weight, call->x.rows);

    queue work = open_queue(context);
    int64_t most =
        chunk_rows(state, weight, needs_rearranging(weight, call->x) || weight.columns % STEP);
    for (int64_t first = 0; first < call->x.rows; first += most) {
        int count = (int)smaller(most, call->x.rows - first);
        row_list rows = dense_rows(state, weight, call->x.dtype, count);
        operand x =
            nib_cuda_gather(work, weight, rows, {rows_of(call->x, first, count)}, room.gathered);
        tile_job job = job_for(*call, rows, x, {rows_of(call->y, first, count)}, room.partial_sums);
        nib_cuda_multiply(work, job, room.strip);
    }
    return close_queue(work);
}
