// The ways in which the back end runs a graph's nodes, and what they work with.
#ifndef NIB_GGML_STEPS_H
#define NIB_GGML_STEPS_H

#include "buffers.h"
#include "scratch.h"
#include "usage.h"

// A light node with fewer values takes longer on threads, which must then meet, than on one.
enum { LEAST_SHARED_VALUES = 32 << 10 };

// What ggml calls a back end: each of llama.cpp's contexts has one.
struct stream {
    struct ggml_backend backend;
    struct ggml_backend_device device; // see stream.c
    bool takes_attention, has_run, is_measuring;

    nib_context *context;
    nib_precision precision;
    struct scratch ids, rows, keys, values;

    ggml_backend_t cpu; // ggml's, for the nodes that are delegated
    ggml_backend_set_n_threads_t set_cpu_threads;
    ggml_abort_callback should_abort;
    void *abort_state;
};

// What came of trying to run some nodes, from a given one on.
struct outcome {
    int end; // the place after the last node that it covers; 0 if it does not apply
    enum step step;
    nib_status status;
};

// Each runs what it can of the graph, beginning with a node that computes something.
struct outcome try_layer(struct stream *stream, const struct ggml_cgraph *graph, int at);
struct outcome try_shared_products(struct stream *stream, const struct ggml_cgraph *graph, int at);
struct outcome try_product(struct stream *stream, const struct ggml_cgraph *graph, int at);
struct outcome try_lookup(struct stream *stream, const struct ggml_cgraph *graph, int at);
struct outcome try_norm(struct stream *stream, const struct ggml_cgraph *graph, int at);
struct outcome try_attention(struct stream *stream, const struct ggml_cgraph *graph, int at);

// Whether try_norm might begin here.
bool may_normalize(const struct ggml_cgraph *graph, int at);

// Has ggml's CPU back end run the nodes from `at`, up to the next that may be ours. Sets `end`.
enum ggml_status delegate(struct stream *stream, const struct ggml_cgraph *graph, int at, int *end);

#endif
