#include "cpu/matmul/slots.h"

#include <string.h>

// These bound the scratch, and still give each of 256 experts enough rows to be worth reading.
enum { CHUNK_TOKENS = 2048, CHUNK_SLOTS = 1 << 15 };

struct slots nib_cpu_take_slots(const nib_context *context, struct arena *arena, int64_t experts,
                                int64_t tokens, int64_t top_k) {
    tokens = smaller(tokens, smaller(CHUNK_TOKENS, divide_up(CHUNK_SLOTS, top_k)));
    struct slots slots = {.chunk_tokens = tokens, .experts = experts};
    slots.ends = take(arena, experts + 1, sizeof *slots.ends);
    slots.slots = take(arena, tokens * top_k, sizeof *slots.slots);
    slots.tokens = take(arena, tokens * top_k, sizeof *slots.tokens);
    slots.empty_block = nib_cpu_take_row_block(context, arena, tokens * top_k);
    return slots;
}

void nib_cpu_sort_slots(struct slots *slots, const nib_routing *chunk, const int32_t *expert_map,
                        int64_t global_experts) {
    int32_t count = (int32_t)(chunk->tokens * chunk->top_k), *ends = slots->ends;
    memset(ends, 0, (size_t)(slots->experts + 1) * sizeof *ends);
    for (int32_t slot = 0; slot < count; slot++)
        ends[local_expert(chunk->ids[slot], slots->experts, expert_map, global_experts)]++;
    slots->routed = count - ends[slots->experts];
    for (int32_t expert = 0, start = 0; expert <= slots->experts; expert++) {
        int32_t run = ends[expert];
        ends[expert] = start;
        start += run;
    }
    for (int32_t slot = 0; slot < count; slot++) {
        int32_t at =
            ends[local_expert(chunk->ids[slot], slots->experts, expert_map, global_experts)]++;
        slots->slots[at] = slot;
        slots->tokens[at] = slot / (int32_t)chunk->top_k;
    }
    slots->expert = slots->next = 0;
}

struct row_block nib_cpu_next_row_block(const nib_context *context, const struct cpu_weight *weight,
                                        struct slots *slots) {
    struct row_block block = slots->empty_block;
    block.x_rows = slots->tokens + slots->next;
    block.y_rows = slots->slots + slots->next;
    for (; slots->expert < slots->experts; slots->expert++) {
        int64_t end = slots->ends[slots->expert];
        if (slots->next == end) continue;
        // As if the others had as many rows.
        int64_t experts = smaller(slots->routed, block.room) / (end - slots->next);
        struct breadth breadth = {weight->panels, larger(experts, 1)};
        slots->next += nib_cpu_add_to_row_block(context, weight, breadth, &block, slots->expert,
                                                end - slots->next);
        if (slots->next < end) break;
    }
    return block;
}
