// Besides its own work, the back end claims the light nodes that follow it, and delegates
// them. That keeps a whole layer in one split of the graph, where it can be reordered and fused.
#include "claims.h"

#include "attention.h"

bool is_light(const struct ggml_tensor *node) {
    switch (node->op) {
    case GGML_OP_ADD:
    case GGML_OP_ADD_ID:
    case GGML_OP_ARGSORT:
    case GGML_OP_CLAMP:
    case GGML_OP_CONCAT:
    case GGML_OP_CONT:
    case GGML_OP_DIV:
    case GGML_OP_GET_ROWS:
    case GGML_OP_GLU:
    case GGML_OP_MUL:
    case GGML_OP_NORM:
    case GGML_OP_RMS_NORM:
    case GGML_OP_ROPE:
    case GGML_OP_SCALE:
    case GGML_OP_SOFT_MAX:
    case GGML_OP_SUM_ROWS:
    case GGML_OP_UNARY: return true;
    default: return false;
    }
}

// The node itself, or else the one whose result the light nodes before it pass on. May be NULL.
static const struct ggml_tensor *heavy_source(const struct ggml_tensor *node) {
    enum { FARTHEST = 48 }; // the sum over a token's experts takes a node for each
    for (int distance = 0; node && distance < FARTHEST; distance++, node = node->src[0])
        if (!is_light(node) && !ggml_op_is_empty(node->op)) return node;
    return NULL;
}

// Left to others, such a node would have its weight unpacked and copied for every token.
static bool touches_sealed(const struct ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && is_sealed(node->src[i])) return true;
    return is_sealed(node);
}

static bool reads_a_gpu(const struct ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        ggml_backend_buffer_t buffer = node->src[i] ? root_of(node->src[i])->buffer : NULL;
        if (buffer && !ggml_backend_buffer_is_host(buffer)) return true;
    }
    return false;
}

bool claims_node(const struct stream *stream, const struct ggml_tensor *node) {
    if (ggml_op_is_empty(node->op)) return is_sealed(node);
    if (touches_sealed(node)) return ggml_backend_supports_op(stream->cpu, node);
    const struct ggml_tensor *source = heavy_source(node);
    bool wanted =
        source && (is_our_product(source) ||
                   (stream->takes_attention && may_attend(source) && !reads_a_gpu(source)));
    return wanted && !reads_a_gpu(node) && ggml_backend_supports_op(stream->cpu, node);
}
