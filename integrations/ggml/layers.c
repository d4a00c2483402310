//   gate = product(x) [+ bias]        or both halves from one product
//   up   = product(x) [+ bias]
//   down = product(glu(gate, up)) [+ bias]
//
// With experts, down is then multiplied by the router's weights, and a view of each slot is summed.
#include "layers.h"

// Whether `view` is a run of each row of `whole`, made just before `at` for one reader.
static bool is_private_view(const struct ggml_cgraph *graph, int at, const struct ggml_tensor *view,
                            const struct ggml_tensor *whole, size_t offset) {
    if (view->op != GGML_OP_VIEW || view->src[0] != whole || view->view_offs != offset)
        return false;
    while (at >= 0 && graph->nodes[at] != view) at--;
    return at >= 0 && is_private(graph, at, 1);
}

static bool is_half(const struct ggml_cgraph *graph, int at, const struct ggml_tensor *view,
                    const struct ggml_tensor *whole, size_t half) {
    return is_private_view(graph, at, view, whole, half * whole->nb[1] / 2) &&
           2 * view->ne[0] == whole->ne[0] && view->nb[1] == whole->nb[1] &&
           view->nb[2] == whole->nb[2] && ggml_nrows(view) == ggml_nrows(whole);
}

// Orders the layer's gate and up by what the node at `at` reads.
static bool match_halves(const struct ggml_cgraph *graph, int at, struct layer *layer) {
    enum { SWAPPED = 1 }; // its place in the node's parameters
    const struct ggml_tensor *glu = graph->nodes[at], *gate = glu->src[0], *up = glu->src[1];
    if (layer->gate.product) {
        if (gate == layer->up.result) {
            struct projection other = layer->gate;
            layer->gate = layer->up;
            layer->up = other;
        }
        return gate == layer->gate.result && up == layer->up.result &&
               is_private(graph, layer->gate.last, 1) && is_private(graph, layer->up.last, 1);
    }
    const struct ggml_tensor *both = layer->up.result;
    if (!up)
        return gate == both && !glu->op_params[SWAPPED] && is_private(graph, layer->up.last, 1);
    return is_half(graph, at, gate, both, 0) && is_half(graph, at, up, both, 1) &&
           is_private(graph, layer->up.last, 2);
}

static bool match_activation(const struct ggml_tensor *glu, struct layer *layer) {
    float alpha = ggml_get_op_params_f32(glu, 2), limit = ggml_get_op_params_f32(glu, 3);
    layer->activation = NIB_CLAMPED_SWIGLU;
    switch (glu->op_params[0]) {
    case GGML_GLU_OP_SWIGLU: layer->activation = NIB_SILU; return true;
    case GGML_GLU_OP_GEGLU: layer->activation = NIB_GELU_TANH; return true;
    case GGML_GLU_OP_GEGLU_ERF: layer->activation = NIB_GELU; return true;
    case GGML_GLU_OP_SWIGLU_OAI: layer->swiglu = (nib_swiglu){alpha, limit, 1}; return true;
    case GGML_GLU_OP_SWIGLU_CLAMP: layer->swiglu = (nib_swiglu){1, limit, 0}; return true;
    default: return false;
    }
}

static bool is_slot(const struct ggml_cgraph *graph, int at, const struct ggml_tensor *view,
                    const struct ggml_tensor *slots, int64_t slot) {
    return is_private_view(graph, at, view, slots, (size_t)slot * slots->nb[1]) &&
           view->ne[0] == slots->ne[0] && view->ne[1] == slots->ne[2] &&
           ggml_nrows(view) == slots->ne[2] && view->nb[1] == slots->nb[2];
}

static bool match_weighted_sum(const struct ggml_cgraph *graph, struct layer *layer) {
    int *at = &layer->last;
    if (!is_private(graph, *at, 1)) return false;
    const struct ggml_tensor *slots = advance(graph, at, GGML_OP_MUL);
    if (!slots || slots->src[0] != layer->down.result || slots->view_src) return false;
    struct ggml_tensor *shares = layer->shares = slots->src[1];
    int64_t top_k = slots->ne[1];
    if (shares->type != GGML_TYPE_F32 || !is_readable(shares) || !ggml_is_contiguous(shares) ||
        shares->ne[0] != 1 || shares->ne[1] != top_k || shares->ne[2] != slots->ne[2])
        return false;
    for (int64_t slot = 1; slot < top_k; slot++) {
        const struct ggml_tensor *before = graph->nodes[*at];
        if (!is_private(graph, *at, slot == 1 ? (int)top_k : 1)) return false;
        const struct ggml_tensor *sum = advance(graph, at, GGML_OP_ADD);
        if (!sum || !is_slot(graph, *at, sum->src[1], slots, slot) ||
            !(slot == 1 ? is_slot(graph, *at, sum->src[0], slots, 0) : sum->src[0] == before))
            return false;
    }
    return true;
}

static bool continues(const struct projection *next, const struct ggml_tensor *first,
                      const struct ggml_tensor *x) {
    const struct ggml_tensor *product = next->product;
    return product->op == first->op && product->src[1] == x && product->src[2] == first->src[2] &&
           product->src[0]->ne[2] == first->src[0]->ne[2];
}

bool match_layer(const struct ggml_cgraph *graph, int at, struct layer *layer) {
    *layer = (struct layer){0};
    if (!match_projection(graph, at, &layer->up)) return false;
    const struct ggml_tensor *first = layer->up.product, *x = first->src[1];
    bool experts = first->op == GGML_OP_MUL_MAT_ID;
    if (experts ? x->ne[1] != 1 || first->src[2]->nb[0] != sizeof(int32_t)
                : first->src[0]->ne[2] != 1)
        return false;

    struct projection second;
    if (match_projection(graph, layer->up.last + 1, &second) && continues(&second, first, x)) {
        layer->gate = layer->up;
        layer->up = second;
    }
    at = layer->up.last;
    const struct ggml_tensor *glu = advance(graph, &at, GGML_OP_GLU);
    if (!glu || !match_halves(graph, at, layer) || !match_activation(glu, layer) ||
        !is_private(graph, at, 1) || !match_projection(graph, at + 1, &layer->down) ||
        !continues(&layer->down, first, glu) || layer->down.product->ne[0] != x->ne[0])
        return false;
    layer->last = layer->down.last;
    return !experts || match_weighted_sum(graph, layer);
}

// ggml ends a graph early at a node that a callback watches, and such callbacks read a product's
// input, as llama-imatrix's does.
static bool may_be_watched(const struct ggml_cgraph *graph, int at) {
    return at + 1 == graph->n_nodes && is_product(graph->nodes[at]) &&
           ggml_node_get_use_count(graph, at) > 0;
}

struct outcome try_layer(struct stream *stream, const struct ggml_cgraph *graph, int at) {
    struct layer layer;
    nib_matrix x, y, biases[3];
    if (!match_layer(graph, at, &layer) || may_be_watched(graph, layer.last) ||
        !as_matrix(layer.up.product->src[1], &x) || !as_matrix(graph->nodes[layer.last], &y))
        return (struct outcome){0};

    const struct projection *parts[] = {&layer.gate, &layer.up, &layer.down};
    const nib_weight *weights[3] = {0};
    nib_mlp_options options = {
        .size = sizeof options,
        .precision = stream->precision,
        .activation = layer.activation,
        .swiglu = layer.activation == NIB_CLAMPED_SWIGLU ? &layer.swiglu : NULL,
        .gate_bias = bias_of(&layer.gate, &biases[0]),
        .up_bias = bias_of(&layer.up, &biases[1]),
        .down_bias = bias_of(&layer.down, &biases[2]),
    };
    for (int i = !layer.gate.product; i < 3; i++) {
        weights[i] = weight_of(parts[i]->product);
        if (!weights[i] || precision_of(stream, parts[i]->product) != options.precision)
            return (struct outcome){0};
    }
    nib_routing routing = {0};
    if (layer.shares) {
        routing = routing_of(stream, layer.up.product);
        routing.weights = layer.shares->data;
    }
    return (struct outcome){layer.last + 1, layer.shares ? STEP_EXPERT_LAYER : STEP_DENSE_LAYER,
                            nib_mlp(stream->context, weights[0], weights[1], weights[2], &x,
                                    layer.shares ? &routing : NULL, &y, &options)};
}
