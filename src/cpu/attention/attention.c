// Cuts attention into blocks of queries, and shares those between threads.
#include "cpu/cpu.h"
#include "runtime/parallel.h"

enum { LEAST_MULTIPLIES = 256 << 10 }; // that are worth a thread

struct blocks {
    const struct tier *tier;
    const struct attention *attention;
    int64_t queries, each, count; // for one head of keys
    uint8_t *scratch;
    int64_t worker_bytes;
};

static struct query_block take_block(const struct blocks *blocks, struct arena *arena) {
    const struct attention *attention = blocks->attention;
    int64_t key_size = padded_head(attention->k.size), value_size = padded_head(attention->v.size);
    struct query_block block = {.attention = attention};
    block.queries = take(arena, key_size * blocks->each, sizeof(float));
    block.outputs = take(arena, value_size * blocks->each, sizeof(float));
    block.scores = take(arena, KEY_TILE * blocks->each, sizeof(float));
    block.keys = take(arena, KEY_TILE * key_size, sizeof(float));
    block.values = take(arena, KEY_TILE * value_size, sizeof(float));
    return block;
}

// Under a causal mask later tokens take longer, so they go first.
static void attend_blocks(const void *argument, int worker, nib_range items) {
    const struct blocks *blocks = argument;
    struct arena arena = {.memory = blocks->scratch + worker * blocks->worker_bytes};
    struct query_block block = take_block(blocks, &arena);
    for (int64_t item = items.begin; item < items.end; item++) {
        block.key_head = item / blocks->count;
        block.first = (blocks->count - 1 - item % blocks->count) * blocks->each;
        block.count = smaller(blocks->each, blocks->queries - block.first);
        blocks->tier->attend(&block);
    }
}

nib_status nib_cpu_attention(nib_context *context, const struct attention *attention) {
    int64_t key_heads = attention->k.heads, lanes = context->tier->lanes;
    struct blocks blocks = {.tier = context->tier, .attention = attention};
    blocks.queries = attention->q.tokens * (attention->q.heads / key_heads);
    int64_t work = smaller(blocks.queries * key_heads, INT16_MAX) *
                   smaller(attention->keys, INT16_MAX) * (attention->k.size + attention->v.size);
    int workers = nib_workers_for(context, work, LEAST_MULTIPLIES);

    // A larger block converts the keys less often, but each thread should have a few.
    int64_t vectors = divide_up(blocks.queries, lanes);
    int64_t wanted = divide_up(4 * ((int64_t)workers - 1) + 1, key_heads);
    blocks.each = lanes * smaller(divide_up(vectors, wanted), QUERY_VECTORS);
    blocks.count = divide_up(blocks.queries, blocks.each);

    struct arena one = {0};
    take_block(&blocks, &one);
    blocks.worker_bytes = worker_stride((int64_t)one.used);
    TRY(nib_reserve_scratch(context, (size_t)(workers * blocks.worker_bytes)));
    blocks.scratch = context->scratch;
    nib_run_ranges(context, work / LEAST_MULTIPLIES, key_heads * blocks.count, attend_blocks,
                   &blocks);
    return NIB_OK;
}
