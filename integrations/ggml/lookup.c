// Looks up tokens in a packed embedding, which then needs no copy of its blocks.
#include "products.h"

struct outcome try_lookup(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    const struct ggml_tensor *node = graph->nodes[at], *table = node->src[0], *ids = node->src[1];
    nib_matrix y;
    if (node->op != GGML_OP_GET_ROWS || table->view_src || !ggml_is_matrix(table) ||
        !packing_of(table) || !ggml_is_vector(ids) || !ggml_is_contiguous(ids) ||
        !is_readable(node) || !as_matrix(node, &y))
        return (struct outcome){0};
    return (struct outcome){at + 1, STEP_LOOKUP,
                            nib_gather_rows(stream->context, weight_of(node), ids->data, &y)};
}
