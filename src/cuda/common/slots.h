// Sorts a chunk of slots by expert on the device, so that the host never reads the routing.
#ifndef NIB_CUDA_COMMON_SLOTS_H
#define NIB_CUDA_COMMON_SLOTS_H

#include "cuda/common/product.h"

// The order within an expert may vary from run to run. No row's result depends on it.
struct sorted_slots {
    int64_t chunk_tokens, room; // room: the slots of a chunk
    int32_t *slots;             // by row; skipped slots come last
    batch *batches;
    int32_t *cursors; // by expert, if they are too many for shared memory
};

static inline nib_routing chunk_of(const nib_routing &routing, const sorted_slots &sorted,
                                   int64_t first) {
    return {routing.ids + first * routing.top_k,
            routing.weights ? routing.weights + first * routing.top_k : nullptr,
            smaller(sorted.chunk_tokens, routing.tokens - first), routing.top_k};
}

static inline int tile_for_slots(const gpu *state, const packed &weight, nib_dtype dtype,
                                 const nib_routing &routing) {
    return state->family->choose_tile(state, weight, dtype,
                                      expected_rows(routing.tokens, routing.top_k, weight.experts),
                                      smaller(routing.tokens * routing.top_k, weight.experts));
}

extern "C" {
sorted_slots nib_cuda_take_slots(const gpu *state, arena *space, int64_t experts, int64_t tokens,
                                 int64_t top_k);

// The number of batches depends only on shapes: those that the routing leaves over are empty.
// A few slots are left unsorted, if the tile can find its own.
row_list nib_cuda_sort_slots(queue &work, const slot_source &source, const sorted_slots &sorted,
                             int tile, bool batch_skipped);
}

#endif
