// ggml's flash attention, for prompts.
#include "products.h"

enum source { QUERIES, KEYS, VALUES, MASK, SINKS, KEY_ROWS, SOURCES };
enum parameter { SCALE, ALIBI, SOFTCAP };

// With fewer, the vectors would be partly empty, and there would be too few blocks for the threads.
enum { LEAST_TOKENS = 4, LEAST_QUERIES = 16 };

bool can_attend(const struct ggml_tensor *node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT || ggml_get_op_params_f32(node, ALIBI) != 0 ||
        ggml_get_op_params_f32(node, SCALE) == 0)
        return false;
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && (i >= SOURCES || (i != KEY_ROWS && !is_readable(node->src[i]))))
            return false;
    const struct ggml_tensor *q = node->src[QUERIES], *k = node->src[KEYS], *mask = node->src[MASK];
    return (!mask || mask->ne[2] == 1) && k->ne[2] == node->src[VALUES]->ne[2] &&
           q->ne[1] >= LEAST_TOKENS && q->ne[1] * q->ne[2] >= LEAST_QUERIES * k->ne[2];
}

// The last axis counts sequences, and all but the mask repeat theirs for neighbours.
static nib_head_vectors vectors_of(const struct ggml_tensor *tensor, int token_axis,
                                   int64_t sequence, int64_t sequences) {
    int head_axis = 3 - token_axis;
    size_t offset = (size_t)(sequence / (sequences / tensor->ne[3])) * tensor->nb[3];
    return (nib_head_vectors){
        .data = (char *)tensor->data + offset,
        .dtype = dtype_of(tensor),
        .tokens = tensor->ne[token_axis],
        .heads = tensor->ne[head_axis],
        .size = tensor->ne[0],
        .token_stride = tensor->ne[token_axis] > 1 ? stride_of(tensor, token_axis) : 0,
        .head_stride = tensor->ne[head_axis] > 1 ? stride_of(tensor, head_axis) : 0,
    };
}

static nib_status attend(struct stream *stream, const struct ggml_tensor *node, int64_t sequence) {
    const struct ggml_tensor *mask = node->src[MASK], *rows = node->src[KEY_ROWS];
    nib_head_vectors q = vectors_of(node->src[QUERIES], 1, sequence, node->ne[3]);
    nib_head_vectors k = vectors_of(node->src[KEYS], 1, sequence, node->ne[3]);
    nib_head_vectors v = vectors_of(node->src[VALUES], 1, sequence, node->ne[3]);
    nib_head_vectors y = vectors_of(node, 2, sequence, node->ne[3]);
    nib_attention_options options = {
        .size = sizeof options,
        .scale = ggml_get_op_params_f32(node, SCALE),
        .softcap = ggml_get_op_params_f32(node, SOFTCAP),
        .sinks = node->src[SINKS] ? node->src[SINKS]->data : NULL,
    };
    if (rows) options.key_tokens = (const void *)((char *)rows->data + sequence * rows->nb[1]);
    nib_matrix biases;
    if (mask) {
        biases =
            (nib_matrix){(char *)mask->data + sequence % mask->ne[3] * mask->nb[3], dtype_of(mask),
                         q.tokens, rows ? rows->ne[0] : k.tokens, stride_of(mask, 1)};
        options.mask = &biases;
    }
    return nib_attention(stream->context, &q, &k, &v, &y, &options);
}

struct outcome try_attention(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    const struct ggml_tensor *node = graph->nodes[at];
    if (!can_attend(node)) return (struct outcome){0};
    nib_status status = NIB_OK;
    for (int64_t sequence = 0; status == NIB_OK && sequence < node->ne[3]; sequence++)
        status = attend(stream, node, sequence);
    return (struct outcome){at + 1, STEP_ATTENTION, status};
}
