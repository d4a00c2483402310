// Sorts a chunk of tokens' slots by expert, and deals them out in row blocks.
#ifndef NIB_CPU_MATMUL_SLOTS_H
#define NIB_CPU_MATMUL_SLOTS_H

#include "cpu/matmul/product.h"

struct slots {
    int64_t chunk_tokens; // how many tokens are sorted at a time
    int64_t experts;
    int32_t *ends;           // by expert: where its run ends in `slots`. Skipped slots come last.
    int32_t *slots, *tokens; // both count from the start of the chunk
    struct row_block empty_block;
    int64_t routed;       // the slots that have an expert
    int64_t expert, next; // how far the row blocks have come
};

struct slots nib_cpu_take_slots(const nib_context *context, struct arena *arena, int64_t experts,
                                int64_t tokens, int64_t top_k);

// Slots that meet one expert keep their order. `expert_map` may be NULL.
void nib_cpu_sort_slots(struct slots *slots, const nib_routing *chunk, const int32_t *expert_map,
                        int64_t global_experts);

// The next row block, with tokens as its rows of x and slots as its rows of y; empty after the
// last.
struct row_block nib_cpu_next_row_block(const nib_context *context, const struct cpu_weight *weight,
                                        struct slots *slots);

static inline nib_routing chunk_of(const nib_routing *routing, const struct slots *slots,
                                   int64_t first_token) {
    int64_t first = first_token * routing->top_k;
    return (nib_routing){routing->ids + first, routing->weights ? routing->weights + first : NULL,
                         smaller(slots->chunk_tokens, routing->tokens - first_token),
                         routing->top_k};
}

#endif
