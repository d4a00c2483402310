// The expert product: each slot's own row of output.
#include "cuda/common/slots.h"

struct experts_scratch {
    sorted_slots sorted;
    words4 *partial_sums;
    nib_matrix gathered;
};

static experts_scratch take_scratch(const gpu *state, arena *space, const packed &weight,
                                    int64_t tokens, int64_t top_k) {
    sorted_slots sorted = nib_cuda_take_slots(state, space, weight.experts, tokens, top_k);
    return {sorted, state->family->take_partial_sums(state, space, weight, sorted.room),
            take_rows(space, weight, sorted.room)};
}

size_t nib_cuda_experts_scratch(const nib_context *context, const nib_weight *weight,
                                int64_t tokens, int64_t top_k) {
    arena space = {};
    take_scratch(context->gpu, &space, packed_of(weight), tokens, top_k);
    return space.used;
}

nib_status nib_cuda_matmul_experts(nib_context *context, const product *call,
                                   const nib_routing *routing) {
    const packed &weight = packed_of(call->weight);
    int64_t tokens = routing->tokens, top_k = routing->top_k;
    arena space = {nullptr, nib_cuda_experts_scratch(context, call->weight, tokens, top_k)};
    TRY(nib_cuda_begin_product(context, &call->x, &space));
    experts_scratch room = take_scratch(context->gpu, &space, weight, tokens, top_k);
    int64_t x_rows_each = call->x.rows == tokens ? 1 : top_k;

    queue work = open_queue(context);
    for (int64_t first = 0; first < tokens; first += room.sorted.chunk_tokens) {
        nib_routing chunk = chunk_of(*routing, room.sorted, first);
        int tile = tile_for_slots(context->gpu, weight, call->x.dtype, chunk);
        row_list rows = nib_cuda_sort_slots(work, {chunk, weight.experts}, room.sorted, tile, true);
        operand x = {rows_of(call->x, first * x_rows_each, chunk.tokens * x_rows_each),
                     (int)(top_k / x_rows_each)};
        operand y = {rows_of(call->y, first * top_k, rows.count), 1};
        x = nib_cuda_gather(work, weight, rows, x, room.gathered);
        work.gpu->family->multiply(work, job_for(*call, rows, x, y, room.partial_sums));
    }
    return close_queue(work);
}
