// Gated layers, dense or of experts, as llama.cpp builds them.
#ifndef NIB_GGML_LAYERS_H
#define NIB_GGML_LAYERS_H

#include "products.h"

struct layer {
    struct projection gate, up, down; // with no gate, `up` holds both
    nib_activation activation;
    nib_swiglu swiglu;
    struct ggml_tensor *shares; // the router's weights; NULL in a dense layer
    int last;                   // the place of the node that holds its output
};

// Like match_projection, it looks only at the graph.
bool match_layer(const struct ggml_cgraph *graph, int at, struct layer *layer);

#endif
