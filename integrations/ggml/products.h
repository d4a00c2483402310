// Weight products, as ggml's graphs hold them.
#ifndef NIB_GGML_PRODUCTS_H
#define NIB_GGML_PRODUCTS_H

#include "steps.h"

// A product by a weight of ours, and the bias that the next node may add to it.
struct projection {
    struct ggml_tensor *product, *bias; // `bias` may be NULL
    struct ggml_tensor *result;         // the last of its nodes
    int last;                           // and that node's place
};

static inline bool is_our_product(const struct ggml_tensor *node) {
    return is_product(node) && is_sealed(node->src[0]);
}

// Whether a tensor holds floats that nibblas can read where they lie.
static inline bool is_readable(const struct ggml_tensor *tensor) {
    return has_float_rows(tensor) && !packing_of(tensor);
}

// Finds the projection that begins with the first working node from `at` on. It looks only at the
// graph, so it serves before the tensors have memory.
bool match_projection(const struct ggml_cgraph *graph, int at, struct projection *projection);

// NULL if the product's weight is not packed.
const nib_weight *weight_of(const struct ggml_tensor *product);

// NULL if the projection has no bias, or else `matrix`.
const nib_matrix *bias_of(const struct projection *projection, nib_matrix *matrix);

nib_precision precision_of(const struct stream *stream, const struct ggml_tensor *product);

// Copies the ids of an expert product, which are a strided view. They are NULL if memory ran out.
nib_routing routing_of(struct stream *stream, const struct ggml_tensor *product);

#endif
