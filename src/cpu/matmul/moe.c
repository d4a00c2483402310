// The fused layer. A row block of slots goes through both products while its values are in cache,
// and is then added to its tokens. So a token's slots are added in order of expert, in any batch.
#include "cpu/cpu.h"
#include "cpu/matmul/gated.h"
#include "cpu/matmul/slots.h"
#include "runtime/parallel.h"

#include <string.h>

enum { LEAST_ADDED = 16 << 10 }; // values that are worth a thread

struct scratch {
    struct slots slots;
    struct gated_products products;
    struct prepared_tokens tokens;
    nib_matrix downs;  // by row of the row block
    float *weights;    // likewise
    nib_matrix totals; // by token of the chunk
};

static struct scratch take_scratch(const nib_context *context, struct arena *arena,
                                   const struct moe *moe) {
    const nib_weight *down = moe->down.weight;
    struct scratch scratch = {.slots = nib_cpu_take_slots(context, arena, down->experts,
                                                          moe->routing.tokens, moe->routing.top_k)};
    int64_t rows = scratch.slots.empty_block.room;
    scratch.downs = take_floats(arena, rows, down->rows);
    scratch.weights = take(arena, rows, sizeof *scratch.weights);
    scratch.totals = take_floats(arena, scratch.slots.chunk_tokens, down->rows);
    scratch.tokens = nib_cpu_take_tokens(arena, cpu_weight_of(moe->gate_up.weight),
                                         scratch.slots.chunk_tokens, moe->routing.top_k);
    scratch.products = take_gated_products(context, arena, moe, rows);
    return scratch;
}

size_t nib_cpu_moe_scratch(const nib_context *context, const struct moe *moe) {
    struct arena arena = {0};
    take_scratch(context, &arena, moe);
    return arena.used;
}

struct chunk {
    const struct moe *moe;
    const struct scratch *scratch;
    nib_routing routing;
    nib_matrix x, y;
    struct row_block block;
};

static void clear_totals(const void *argument, int worker, nib_range tokens) {
    (void)worker;
    const nib_matrix *totals = &((const struct chunk *)argument)->scratch->totals;
    memset(matrix_at(totals, tokens.begin, 0), 0,
           (size_t)((tokens.end - tokens.begin) * totals->stride) * sizeof(float));
}

// Threads share the tokens, so that each token's slots stay in order.
static void add_row_block(const void *argument, int worker, nib_range tokens) {
    (void)worker;
    const struct chunk *chunk = argument;
    const struct scratch *scratch = chunk->scratch;
    for (int64_t row = 0; row < chunk->block.rows; row++) {
        int64_t token = chunk->block.x_rows[row];
        if (token < tokens.begin || token >= tokens.end) continue;
        cpu_weight_of(chunk->moe->down.weight)
            ->tier->add_scaled((float *)matrix_at(&scratch->totals, token, 0),
                               (const float *)matrix_at(&scratch->downs, row, 0),
                               chunk->moe->weight_on_input ? 1 : scratch->weights[row],
                               chunk->y.columns);
    }
}

static void store_totals(const void *argument, int worker, nib_range tokens) {
    (void)worker;
    const struct chunk *chunk = argument;
    for (int64_t token = tokens.begin; token < tokens.end; token++)
        cpu_weight_of(chunk->moe->down.weight)
            ->tier->quantize->convert(matrix_at(&chunk->y, token, 0), chunk->y.dtype,
                                      matrix_at(&chunk->scratch->totals, token, 0), NIB_F32,
                                      chunk->y.columns);
}

static void for_tokens(const nib_context *context, const struct chunk *chunk, int64_t rows,
                       range_task *task) {
    int64_t portions = rows * chunk->y.columns / LEAST_ADDED;
    nib_run_ranges(context, portions, chunk->routing.tokens, task, chunk);
}

static void run_row_block(const nib_context *context, const struct chunk *chunk) {
    const struct scratch *scratch = chunk->scratch;
    struct row_block block = chunk->block;
    for (int64_t row = 0; row < block.rows; row++)
        scratch->weights[row] = chunk->routing.weights[block.y_rows[row]];

    struct gated_products products = scratch->products;
    for (int i = 0; i < products.down; i++) products.of[i].x = chunk->x;
    struct product *down = &products.of[products.down];
    down->y = scratch->downs;
    down->gate_factors = chunk->moe->weight_on_input ? scratch->weights : NULL;
    block.y_rows = NULL;
    nib_cpu_multiply_shared(context, products.of, products.down, &block, products.workspaces);
    block.x_rows = NULL;
    nib_cpu_multiply(context, down, &block, &products.workspaces[products.down]);
    for_tokens(context, chunk, block.rows, add_row_block);
}

nib_status nib_cpu_moe(nib_context *context, const struct moe *moe) {
    const nib_weight *gate_up = moe->gate_up.weight;
    int64_t tokens = moe->routing.tokens;
    struct arena arena = {.used = nib_cpu_moe_scratch(context, moe)};
    TRY(move_to_scratch(context, &arena));
    struct scratch scratch = take_scratch(context, &arena, moe);

    for (int64_t first = 0; first < tokens; first += scratch.slots.chunk_tokens) {
        struct chunk chunk = {.moe = moe, .scratch = &scratch};
        chunk.routing = chunk_of(&moe->routing, &scratch.slots, first);
        chunk.x = rows_of(moe->gate_up.x, first, chunk.routing.tokens);
        chunk.y = rows_of(moe->down.y, first, chunk.routing.tokens);
        nib_cpu_sort_slots(&scratch.slots, &chunk.routing, moe->expert_map, moe->global_experts);
        struct prepared_tokens prepared = scratch.tokens;
        prepared.slots = scratch.slots.routed;
        scratch.products.workspaces[0].tokens = &prepared;
        for_tokens(context, &chunk, chunk.routing.tokens, clear_totals);
        while (
            (chunk.block = nib_cpu_next_row_block(context, cpu_weight_of(gate_up), &scratch.slots))
                .rows)
            run_row_block(context, &chunk);
        for_tokens(context, &chunk, chunk.routing.tokens, store_totals);
    }
    return NIB_OK;
}
