// The expert product: each slot's own row of output.
#include "cpu/cpu.h"
#include "cpu/matmul/slots.h"

#include <string.h>

struct scratch {
    struct slots slots;
    struct prepared_tokens tokens;
    struct workspace workspace;
};

static struct scratch take_scratch(const nib_context *context, struct arena *arena,
                                   const nib_weight *weight, int64_t tokens, int64_t top_k) {
    const struct cpu_weight *own = cpu_weight_of(weight);
    struct scratch scratch = {
        .slots = nib_cpu_take_slots(context, arena, weight->experts, tokens, top_k)};
    scratch.tokens = nib_cpu_take_tokens(arena, own, scratch.slots.chunk_tokens, top_k);
    scratch.workspace = nib_cpu_take_workspace(context, arena, own, scratch.slots.empty_block.room);
    return scratch;
}

size_t nib_cpu_experts_scratch(const nib_context *context, const nib_weight *weight, int64_t tokens,
                               int64_t top_k) {
    struct arena arena = {0};
    take_scratch(context, &arena, weight, tokens, top_k);
    return arena.used;
}

nib_status nib_cpu_matmul_experts(nib_context *context, const struct product *product,
                                  const nib_routing *routing) {
    const nib_weight *weight = product->weight;
    int64_t tokens = routing->tokens, top_k = routing->top_k;
    struct arena arena = {.used = nib_cpu_experts_scratch(context, weight, tokens, top_k)};
    TRY(move_to_scratch(context, &arena));
    struct scratch scratch = take_scratch(context, &arena, weight, tokens, top_k);
    struct slots *slots = &scratch.slots;
    int64_t x_rows_each = product->x.rows == tokens ? 1 : top_k;

    for (int64_t first = 0; first < tokens; first += slots->chunk_tokens) {
        nib_routing chunk = chunk_of(routing, slots, first);
        struct product part = *product;
        part.x = rows_of(product->x, first * x_rows_each, chunk.tokens * x_rows_each);
        part.y = rows_of(product->y, first * top_k, chunk.tokens * top_k);
        nib_cpu_sort_slots(slots, &chunk, NULL, 0);
        struct prepared_tokens prepared = scratch.tokens;
        prepared.slots = slots->routed;
        if (x_rows_each == 1) scratch.workspace.tokens = &prepared;
        for (struct row_block block;
             (block = nib_cpu_next_row_block(context, cpu_weight_of(weight), slots)).rows;) {
            if (x_rows_each > 1) block.x_rows = block.y_rows;
            nib_cpu_multiply(context, &part, &block, &scratch.workspace);
        }
        for (int64_t skipped = slots->next; skipped < part.y.rows; skipped++)
            memset(matrix_at(&part.y, slots->slots[skipped], 0), 0,
                   (size_t)(part.y.columns * dtype_bytes(part.y.dtype)));
    }
    return NIB_OK;
}
