// Flash attention is one node. Without it, llama.cpp builds
//
//   product(v, softmax([scale(tanh(scale(] product(k, q) [)))]))
#include "attention.h"

// With fewer, the vectors would be partly empty, and there would be too few blocks for the threads.
enum { LEAST_TOKENS = 4, LEAST_QUERIES = 16, LEAST_TOKENS_TO_COPY = 32 };

static float parameter(const struct ggml_tensor *node, uint32_t place) {
    return ggml_get_op_params_f32(node, place);
}

bool has_plain_cache(const struct attention *attention) {
    return attention->flash && is_readable(attention->k) && is_readable(attention->v);
}

static bool is_expandable(const struct ggml_tensor *cache) {
    return !packing_of(cache) && cache->nb[0] == ggml_type_size(cache->type) &&
           ggml_get_type_traits(cache->type)->to_float;
}

// A sequence with a list of rows may use only a small part of the cache, which is not worth a copy.
static bool can_read_cache(const struct attention *attention) {
    const struct ggml_tensor *k = attention->k, *v = attention->v;
    return has_plain_cache(attention) ||
           ((is_readable(k) || is_expandable(k)) &&
            (is_readable(v) || (attention->flash && is_expandable(v))) && !attention->key_rows &&
            attention->q->ne[1] >= LEAST_TOKENS_TO_COPY);
}

static bool can_run(const struct attention *attention) {
    const struct ggml_tensor *q = attention->q, *k = attention->k, *mask = attention->mask;
    return attention->scale != 0 && is_readable(q) && can_read_cache(attention) &&
           (!attention->sinks || is_readable(attention->sinks)) &&
           (!mask || (is_readable(mask) && mask->ne[2] == 1)) && k->ne[2] == attention->v->ne[2] &&
           q->ne[1] >= LEAST_TOKENS && q->ne[1] * q->ne[2] >= LEAST_QUERIES * k->ne[2];
}

static bool match_flash(const struct ggml_tensor *node, struct attention *attention) {
    enum { SCALE, ALIBI, SOFTCAP, SOURCES = 6 };
    if (node->op != GGML_OP_FLASH_ATTN_EXT || parameter(node, ALIBI) != 0) return false;
    for (int i = SOURCES; i < GGML_MAX_SRC; i++)
        if (node->src[i]) return false;
    *attention = (struct attention){.q = node->src[0],
                                    .k = node->src[1],
                                    .v = node->src[2],
                                    .mask = node->src[3],
                                    .sinks = node->src[4],
                                    .key_rows = node->src[5],
                                    .scale = parameter(node, SCALE),
                                    .softcap = parameter(node, SOFTCAP),
                                    .flash = true};
    return can_run(attention);
}

// llama.cpp permutes the keys and the queries to bring each head's tokens together.
static bool is_scoring(const struct ggml_tensor *node) {
    return node->op == GGML_OP_MUL_MAT && node->src[0]->op == GGML_OP_PERMUTE &&
           node->src[1]->op == GGML_OP_PERMUTE && node->ne[1] >= LEAST_TOKENS_TO_COPY;
}

bool may_attend(const struct ggml_tensor *node) {
    if (node->op != GGML_OP_MUL_MAT || node->src[1]->op != GGML_OP_SOFT_MAX)
        return is_scoring(node) || match_flash(node, &(struct attention){0});
    node = node->src[1]->src[0];
    while (node->op == GGML_OP_SCALE || node->op == GGML_OP_UNARY) node = node->src[0];
    return is_scoring(node);
}

// Moves on to a node that is the only one to read the node at `at`, as the given source.
static const struct ggml_tensor *follow(const struct ggml_cgraph *graph, int *at, enum ggml_op op,
                                        int source) {
    int next = *at;
    const struct ggml_tensor *node = advance(graph, &next, op);
    if (!node || node->src[source] != graph->nodes[*at] || !is_private(graph, *at, 1)) return NULL;
    *at = next;
    return node;
}

static bool match_unfused(const struct ggml_cgraph *graph, int at, struct attention *attention) {
    enum { SCALE, BIAS, ALIBI = 1 };
    const struct ggml_tensor *scores = graph->nodes[at], *outer = NULL;
    if (!is_scoring(scores)) return false;
    const struct ggml_tensor *inner = follow(graph, &at, GGML_OP_SCALE, 0);
    if (inner) {
        const struct ggml_tensor *tanh = follow(graph, &at, GGML_OP_UNARY, 0);
        outer = follow(graph, &at, GGML_OP_SCALE, 0);
        if (!tanh || tanh->op_params[0] != GGML_UNARY_OP_TANH || !outer ||
            parameter(inner, BIAS) != 0 || parameter(outer, BIAS) != 0)
            return false;
    }
    const struct ggml_tensor *softmax = follow(graph, &at, GGML_OP_SOFT_MAX, 0);
    const struct ggml_tensor *output = follow(graph, &at, GGML_OP_MUL_MAT, 1);
    if (!softmax || !output || parameter(softmax, ALIBI) != 0) return false;
    float softcap = outer ? parameter(outer, SCALE) * parameter(softmax, SCALE) : 0;
    *attention = (struct attention){
        .q = scores->src[1],
        .k = scores->src[0],
        .v = output->src[0],
        .mask = softmax->src[1],
        .sinks = softmax->src[2],
        .scale = inner ? parameter(inner, SCALE) * softcap : parameter(softmax, SCALE),
        .softcap = softcap,
        .last = at,
    };
    return can_run(attention);
}

bool match_attention(const struct ggml_cgraph *graph, int at, struct attention *attention) {
    if (!match_flash(graph->nodes[at], attention)) return match_unfused(graph, at, attention);
    attention->last = at;
    return true;
}
