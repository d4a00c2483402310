// Runs nodes on ggml's CPU back end, which must never see packed bytes.
#include "attention.h"
#include "claims.h"

// Of a light node, in values that are only added.
static int64_t cost_of(const struct ggml_tensor *node) {
    int64_t read = ggml_nelements(node->src[0]);
    if (ggml_nrows(node->src[0]) == 1) return read; // ggml shares whole rows
    switch (node->op) {
    case GGML_OP_ARGSORT: return 128 * read;
    case GGML_OP_ROPE: return 4 * read;
    case GGML_OP_SET_ROWS: return 2 * read;
    default: return MAX(ggml_nelements(node), read);
    }
}

static int threads_for(const struct stream *stream, const struct ggml_cgraph *graph) {
    for (int at = next_working(graph, 0); at < graph->n_nodes; at = next_working(graph, at + 1))
        if (!is_light(graph->nodes[at]) || cost_of(graph->nodes[at]) >= LEAST_SHARED_VALUES)
            return nib_ready_threads(stream->context);
    return 1;
}

static enum ggml_status run_nodes(struct stream *stream, const struct ggml_cgraph *graph,
                                  struct ggml_tensor **nodes, int count) {
    struct ggml_cgraph part = {.n_nodes = count,
                               .nodes = nodes,
                               .use_counts = graph->use_counts,
                               .visited_hash_set = graph->visited_hash_set};
    stream->set_cpu_threads(stream->cpu, threads_for(stream, &part));
    return ggml_backend_graph_compute(stream->cpu, &part);
}

// The node reads copies of its packed sources. One that it writes, as in training, is unpacked.
static enum ggml_status run_on_blocks(struct stream *stream, const struct ggml_cgraph *graph,
                                      const struct ggml_tensor *node) {
    struct packed *packed = packing_of(node);
    if (packed && !unpack_tensor(packed, node)) return GGML_STATUS_ALLOC_FAILED;
    struct ggml_tensor stand_in = *node, sources[GGML_MAX_SRC], *nodes[] = {&stand_in};
    for (int i = 0; i < GGML_MAX_SRC; i++) {
        packed = node->src[i] ? packing_of(node->src[i]) : NULL;
        if (!packed) continue;
        sources[i] = *node->src[i];
        sources[i].data = blocks_of(packed, node->src[i]);
        if (!sources[i].data) return GGML_STATUS_ALLOC_FAILED;
        stand_in.src[i] = &sources[i];
    }
    return run_nodes(stream, graph, nodes, 1);
}

static bool may_be_ours(const struct ggml_cgraph *graph, int at) {
    return touches_packed(graph->nodes[at]) || may_attend(graph->nodes[at]) ||
           may_normalize(graph, at);
}

enum ggml_status delegate(struct stream *stream, const struct ggml_cgraph *graph, int at,
                          int *end) {
    *end = at + 1;
    if (touches_packed(graph->nodes[at])) return run_on_blocks(stream, graph, graph->nodes[at]);
    for (int next; (next = next_working(graph, *end)) < graph->n_nodes; *end = next + 1)
        if (may_be_ours(graph, next)) break;
    return run_nodes(stream, graph, graph->nodes + at, *end - at);
}
