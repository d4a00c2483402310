// Runs attention. A cache that is quantized or transposed is first copied, a head at a time.
#include "attention.h"

// A share of the work: one sequence, and one of so many equal runs of its heads.
struct part {
    int64_t sequence, sequences, run, runs;
};

// The last axis counts sequences, and a tensor with fewer repeats each for its neighbours.
static char *data_of(const struct ggml_tensor *tensor, int head_axis, struct part part) {
    int64_t sequence = part.sequence / (part.sequences / tensor->ne[3]);
    int64_t head = part.run * (tensor->ne[head_axis] / part.runs);
    return (char *)tensor->data + sequence * tensor->nb[3] + head * tensor->nb[head_axis];
}

static nib_head_vectors vectors_of(const struct ggml_tensor *tensor, int head_axis,
                                   struct part part) {
    int token_axis = 3 - head_axis;
    return (nib_head_vectors){
        .data = data_of(tensor, head_axis, part),
        .dtype = dtype_of(tensor),
        .tokens = tensor->ne[token_axis],
        .heads = tensor->ne[head_axis] / part.runs,
        .size = tensor->ne[0],
        .token_stride = stride_of(tensor, token_axis),
        .head_stride = stride_of(tensor, head_axis),
    };
}

struct copy {
    const struct ggml_tensor *cache;
    const char *from;
    nib_head_vectors to;
    int tasks;
};

static nib_range tokens_of(const struct copy *copy, int task) {
    return (nib_range){copy->to.tokens * task / copy->tasks,
                       copy->to.tokens * (task + 1) / copy->tasks};
}

static void expand_tokens(void *argument, int task) {
    const struct copy *copy = argument;
    ggml_to_float_t to_float = ggml_get_type_traits(copy->cache->type)->to_float;
    nib_range tokens = tokens_of(copy, task);
    for (int64_t token = tokens.begin; token < tokens.end; token++)
        to_float(copy->from + token * copy->cache->nb[1],
                 (float *)copy->to.data + token * copy->to.size, copy->to.size);
}

static inline void transpose_as(int64_t bytes, const struct copy *copy, nib_range tokens) {
    enum { TOKENS_AT_ONCE = 32 }; // a cache line of each row
    const int64_t size = copy->to.size;
    for (int64_t first = tokens.begin; first < tokens.end; first += TOKENS_AT_ONCE) {
        int64_t end = MIN(first + TOKENS_AT_ONCE, tokens.end);
        for (int64_t i = 0; i < size; i++) {
            const char *from = copy->from + i * copy->cache->nb[1];
            char *to = (char *)copy->to.data + i * bytes;
            for (int64_t token = first; token < end; token++)
                memcpy(to + token * size * bytes, from + token * bytes, bytes);
        }
    }
}

static void transpose_tokens(void *argument, int task) {
    const struct copy *copy = argument;
    if (copy->to.dtype == NIB_F32)
        transpose_as(4, copy, tokens_of(copy, task));
    else
        transpose_as(2, copy, tokens_of(copy, task));
}

static nib_status read_cache(struct stream *stream, const struct ggml_tensor *cache,
                             bool transposed, struct part part, struct scratch *scratch,
                             nib_head_vectors *vectors) {
    if (!transposed && has_float_rows(cache)) {
        *vectors = vectors_of(cache, 2, part);
        return NIB_OK;
    }
    *vectors = (nib_head_vectors){
        .data = reserve(scratch, (size_t)(cache->ne[0] * cache->ne[1]) * sizeof(float)),
        .dtype = transposed ? dtype_of(cache) : NIB_F32,
        .tokens = cache->ne[!transposed],
        .heads = 1,
        .size = cache->ne[transposed],
    };
    if (!vectors->data) return NIB_OUT_OF_MEMORY;
    struct copy copy = {cache, data_of(cache, 2, part), *vectors,
                        nib_ready_threads(stream->context)};
    return nib_run_tasks(stream->context, copy.tasks, transposed ? transpose_tokens : expand_tokens,
                         &copy);
}

static nib_status attend(struct stream *stream, const struct attention *attention,
                         const struct ggml_tensor *output, struct part part) {
    const struct ggml_tensor *mask = attention->mask, *rows = attention->key_rows;
    nib_head_vectors k, v, q = vectors_of(attention->q, 2, part);
    nib_head_vectors y = vectors_of(output, attention->flash ? 1 : 2, part);
    nib_status status = read_cache(stream, attention->k, false, part, &stream->keys, &k);
    if (status == NIB_OK)
        status = read_cache(stream, attention->v, !attention->flash, part, &stream->values, &v);
    if (status != NIB_OK) return status;

    nib_attention_options options = {
        .size = sizeof options, .scale = attention->scale, .softcap = attention->softcap};
    if (attention->sinks) options.sinks = (float *)attention->sinks->data + part.run * q.heads;
    if (rows) options.key_tokens = (int32_t *)rows->data + part.sequence * stride_of(rows, 1);
    nib_matrix biases;
    if (mask) {
        biases = (nib_matrix){(char *)mask->data + part.sequence % mask->ne[3] * mask->nb[3],
                              dtype_of(mask), q.tokens, rows ? rows->ne[0] : k.tokens,
                              stride_of(mask, 1)};
        options.mask = &biases;
    }
    return nib_attention(stream->context, &q, &k, &v, &y, &options);
}

struct outcome try_attention(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    struct attention attention;
    if (!match_attention(graph, at, &attention)) return (struct outcome){0};
    // nibblas would see only the part in hand, while a later part still needs its inputs.
    const struct ggml_tensor *output = graph->nodes[attention.last];
    if (overlaps(output, attention.q) || overlaps(output, attention.k) ||
        overlaps(output, attention.mask) || overlaps(output, attention.sinks))
        return (struct outcome){0};

    int64_t sequences = output->ne[3], runs = has_plain_cache(&attention) ? 1 : attention.k->ne[2];
    nib_status status = NIB_OK;
    for (int64_t i = 0; status == NIB_OK && i < sequences * runs; i++)
        status =
            attend(stream, &attention, output, (struct part){i / runs, sequences, i % runs, runs});
    return (struct outcome){attention.last + 1, STEP_ATTENTION, status};
}
