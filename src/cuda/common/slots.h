// Sorts a chunk of slots by expert on the device, so that the host never reads the routing.
#ifndef NIB_CUDA_COMMON_SLOTS_H
#define NIB_CUDA_COMMON_SLOTS_H

#include "cuda/common/product.h"

// The order within an expert may vary from run to run. No row's result depends on it.
struct sorted_slots {
    int64_t chunk_tokens, room; // room: the slots of a chunk
    int32_t *slots, *experts;   // by row; skipped slots come last, with the expert past the last
    batch *batches;
    int32_t *cursors; // by expert, if they are too many for shared memory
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

static inline nib_routing chunk_of(const nib_routing &routing, const sorted_slots &sorted,
                                   int64_t first) {
    return {routing.ids + first * routing.top_k,
            routing.weights ? routing.weights + first * routing.top_k : nullptr,
            smaller(sorted.chunk_tokens, routing.tokens - first), routing.top_k};
}

extern "C" {
sorted_slots nib_cuda_take_slots(const gpu *state, arena *space, int64_t experts, int64_t tokens,
                                 int64_t top_k);

// The number of batches depends only on shapes: those that the routing leaves over are empty.
row_list nib_cuda_sort_slots(queue &work, const slot_source &source, const sorted_slots &sorted,
                             int tile, bool batch_skipped);
}

#endif
