// Besides its own work, the back end claims the light nodes that follow it, and delegates
// them. That keeps a whole layer in one split of the graph, where it can be reordered and fused.
// It claims the cache's nodes too, since llama.cpp would run them on all its threads however busy
// the machine is.
#include "claims.h"

#include "attention.h"

#include <omp.h>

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
    case GGML_OP_SET_ROWS:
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

bool touches_packed(const struct ggml_tensor *node) {
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i] && packing_of(node->src[i])) return true;
    return packing_of(node);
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

// Only llama.cpp's own CPU back end can pin threads, and a new thread inherits its parent's CPU.
static bool is_pinned(const struct stream *stream) {
    return nib_threads(stream->context) > 1 && omp_get_num_procs() == 1;
}

// The first graph leaves llama.cpp its first norm, with which it applies --cpu-mask and --prio.
static bool takes_first_nodes(const struct stream *stream) {
    return (stream->has_run || nib_ready_threads(stream->context) < nib_threads(stream->context)) &&
           !is_pinned(stream);
}

// The queries or scores of a node that reads the cache. NULL for any other node.
static const struct ggml_tensor *attending_input(const struct ggml_tensor *node) {
    if (node->op == GGML_OP_FLASH_ATTN_EXT) return node->src[0];
    ggml_backend_buffer_t buffer =
        node->op == GGML_OP_MUL_MAT ? root_of(node->src[0])->buffer : NULL;
    return buffer && buffer->usage == GGML_BACKEND_BUFFER_USAGE_ANY ? node->src[1] : NULL;
}

static bool follows_ours(const struct stream *stream, const struct ggml_tensor *node) {
    const struct ggml_tensor *source = heavy_source(node);
    if (source && is_our_product(source)) return true;
    if (!stream->takes_attention) return false;
    const struct ggml_tensor *input = source ? attending_input(source) : NULL;
    if (source && (may_attend(source) || (input && follows_ours(stream, input))))
        return !reads_a_gpu(source);
    // ggml starts its threads even for a branch that was not chosen, but not to look up a few rows.
    return (!source || is_idle(node)) && node->op != GGML_OP_GET_ROWS && takes_first_nodes(stream);
}

bool claims_node(const struct stream *stream, const struct ggml_tensor *node) {
    if (stream->is_measuring && !touches_packed(node)) return false;
    if (ggml_op_is_empty(node->op)) return is_sealed(node);
    if (touches_sealed(node)) return ggml_backend_supports_op(stream->cpu, node);
    return follows_ours(stream, node) && !reads_a_gpu(node) &&
           ggml_backend_supports_op(stream->cpu, node);
}
