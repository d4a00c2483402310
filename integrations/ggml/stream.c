// ggml asks a device for one buffer type, and puts both weights and activations in it. So the
// registered device, which llama.cpp asks about weights, gives ours. Each stream then shows the
// scheduler a device of its own, which gives the CPU's: activations are neither copied nor doubled.
#include "stream.h"

#include "claims.h"
#include "order.h"

static struct stream *stream_of(ggml_backend_t backend) { return backend->context; }

// ---- Running ---------------------------------------------------------------------------------

// A call that fails has written nothing, so the next way may try. That covers outputs which overlap
// an input of the fused step, and scratch that cannot be had.
static enum ggml_status run_step(struct stream *stream, const struct ggml_cgraph *graph, int *at) {
    static struct outcome (*const WAYS[])(struct stream *, const struct ggml_cgraph *, int) = {
        try_layer, try_shared_products, try_product, try_attention, try_norm, try_lookup};
    int64_t began = nanoseconds_now();
    struct outcome last = {0};
    for (size_t i = 0; i < sizeof WAYS / sizeof *WAYS; i++) {
        struct outcome outcome = WAYS[i](stream, graph, *at);
        if (!outcome.end) continue;
        last = outcome;
        if (outcome.status != NIB_OK) continue;
        count_step(outcome.step, began);
        *at = outcome.end;
        return GGML_STATUS_SUCCESS;
    }
    if (last.status == NIB_OUT_OF_MEMORY) {
        GGML_LOG_ERROR("nibblas: %s: out of memory\n", graph->nodes[*at]->name);
        return GGML_STATUS_ALLOC_FAILED;
    }
    enum ggml_status status = delegate(stream, graph, *at, at);
    count_step(STEP_DELEGATED, began);
    return status;
}

static enum ggml_status compute_graph(ggml_backend_t backend, struct ggml_cgraph *graph) {
    struct stream *stream = stream_of(backend);
    stream->has_run = true;
    for (int at = 0; (at = next_working(graph, at)) < graph->n_nodes;) {
        enum ggml_status status = run_step(stream, graph, &at);
        if (status != GGML_STATUS_SUCCESS) return status;
        if (stream->should_abort && stream->should_abort(stream->abort_state))
            return GGML_STATUS_ABORTED;
    }
    return GGML_STATUS_SUCCESS;
}

// llama.cpp first splits trial graphs, and turns flash attention off if anyone but the CPU claims
// it there. It waits for a back end only once those are over.
static void synchronize(ggml_backend_t backend) { stream_of(backend)->takes_attention = true; }

// ---- Settings --------------------------------------------------------------------------------

static void set_threads(ggml_backend_t backend, int threads) {
    nib_context *context = stream_of(backend)->context;
    if (threads != nib_threads(context) && nib_set_threads(context, threads) != NIB_OK)
        GGML_LOG_WARN("nibblas: %s\n", nib_last_error(context));
}

static void set_abort_callback(ggml_backend_t backend, ggml_abort_callback callback, void *state) {
    stream_of(backend)->should_abort = callback;
    stream_of(backend)->abort_state = state;
}

void *find_setting(ggml_backend_reg_t registration, const char *name) {
    (void)registration;
    if (strcmp(name, "ggml_backend_set_n_threads") == 0) return (void *)set_threads;
    return strcmp(name, "ggml_backend_set_abort_callback") == 0 ? (void *)set_abort_callback : NULL;
}

// ---- Opening and closing ---------------------------------------------------------------------

static ggml_backend_buffer_type_t activation_buffers(ggml_backend_dev_t device) {
    return (void)device, ggml_backend_cpu_buffer_type();
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    return claims_node(device->context, node);
}

static const char *get_name(ggml_backend_t backend) {
    return ggml_backend_dev_name(backend->device);
}

static void close_stream(ggml_backend_t backend) {
    struct stream *stream = stream_of(backend);
    ggml_backend_free(stream->cpu);
    nib_context_destroy(stream->context);
    free(stream->ids.memory);
    free(stream->rows.memory);
    free(stream->keys.memory);
    free(stream->values.memory);
    free(stream);
}

const char *read_precision(nib_precision *precision) {
    const char *name = getenv("NIBBLAS_PRECISION");
    *precision = name && strcmp(name, "accurate") == 0 ? NIB_ACCURATE : NIB_FAST;
    bool known = !name || !*name || *precision == NIB_ACCURATE || strcmp(name, "fast") == 0;
    return known ? NULL : "NIBBLAS_PRECISION must be fast or accurate";
}

// Returns why it failed, or NULL.
static const char *start(struct stream *stream) {
    const char *failure = read_precision(&stream->precision);
    if (failure) return failure;
    if (nib_context_create(NULL, &stream->context) != NIB_OK)
        return nib_last_error(stream->context);
    stream->cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    if (!stream->cpu) return "ggml's CPU back end did not start";
    stream->set_cpu_threads = (ggml_backend_set_n_threads_t)ggml_backend_reg_get_proc_address(
        stream->cpu->device->reg, "ggml_backend_set_n_threads");
    return NULL;
}

ggml_backend_t open_stream(ggml_backend_dev_t device, const char *parameters) {
    static ggml_guid guid = {0x5c, 0x1e, 0x93, 0x07, 0xb4, 0x6a, 0x4d, 0xf2,
                             0x8b, 0x31, 0xe0, 0x79, 0xc6, 0x2d, 0xa8, 0x54};
    (void)parameters;
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream) return NULL;
    stream->device = (struct ggml_backend_device){device->iface, device->reg, stream};
    // In measuring, ggml counts a buffer again for each back end that shares it. So the stream then
    // has a type of its own, and leaves the nodes to the CPU.
    stream->is_measuring = stop_expecting_buffer();
    if (!stream->is_measuring) stream->device.iface.get_buffer_type = activation_buffers;
    stream->device.iface.supports_op = supports_op;
    struct ggml_backend_i calls = {.get_name = get_name,
                                   .free = close_stream,
                                   .synchronize = synchronize,
                                   .graph_compute = compute_graph,
                                   .graph_optimize = order_graph};
    stream->backend = (struct ggml_backend){&guid, calls, &stream->device, stream};
    const char *failure = start(stream);
    if (!failure) return &stream->backend;
    GGML_LOG_ERROR("nibblas: %s\n", failure);
    close_stream(&stream->backend);
    return NULL;
}
