#include "order.h"

#include "attention.h"
#include "layers.h"

// A fused step still reads its inputs while it writes its output. `input` may be NULL.
static void keep(struct ggml_backend_graph_optimize_params *allocator, struct ggml_tensor *input,
                 struct ggml_tensor *output) {
    if (input) allocator->add_alloc_dep(allocator->user_data, input, output);
}

static void move_node(struct ggml_cgraph *graph, int from, int to) {
    struct ggml_tensor *node = graph->nodes[from];
    for (int at = from; at > to; at--) graph->nodes[at] = graph->nodes[at - 1];
    graph->nodes[to] = node;
}

// Moves the later products of the same x up behind this one, and returns the place of the last. A
// node that writes in place may change x or a weight, so none moves past such a node.
static int gather_products(struct ggml_cgraph *graph, const struct projection *first) {
    const struct ggml_tensor *x = first->product->src[1];
    int last = first->last;
    for (int at = last; (at = next_working(graph, at + 1)) < graph->n_nodes;) {
        const struct ggml_tensor *node = graph->nodes[at];
        struct projection other;
        struct layer layer;
        if (node->view_src && (node->view_src == root_of(x) || is_sealed(node))) break;
        if (node->op != GGML_OP_MUL_MAT || node->src[1] != x || node->src[0]->op != GGML_OP_NONE ||
            !match_projection(graph, at, &other))
            continue;
        if (match_layer(graph, at, &layer)) {
            at = layer.last;
            continue;
        }
        move_node(graph, at, ++last);
        if (other.bias) move_node(graph, other.last, ++last);
        at = other.last;
    }
    return last;
}

void order_graph(ggml_backend_t backend, struct ggml_cgraph *graph,
                 struct ggml_backend_graph_optimize_params *allocator) {
    (void)backend;
    for (int at = -1; (at = next_working(graph, at + 1)) < graph->n_nodes;) {
        struct projection projection;
        struct layer layer;
        struct attention attention;
        if (match_layer(graph, at, &layer)) {
            at = layer.last;
            keep(allocator, layer.up.product->src[1], graph->nodes[at]);
            keep(allocator, layer.shares, graph->nodes[at]);
        } else if (match_attention(graph, at, &attention) && !attention.flash) {
            at = attention.last;
            keep(allocator, attention.q, graph->nodes[at]);
            keep(allocator, attention.k, graph->nodes[at]);
            keep(allocator, attention.mask, graph->nodes[at]);
        } else if (graph->nodes[at]->op == GGML_OP_MUL_MAT &&
                   match_projection(graph, at, &projection)) {
            at = gather_products(graph, &projection);
        }
    }
}
