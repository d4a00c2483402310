// Questions about ggml's tensors and graphs.
#ifndef NIB_GGML_TENSORS_H
#define NIB_GGML_TENSORS_H

#include <ggml-backend-impl.h>
#include <ggml-impl.h>
#include <nibblas/nibblas.h>

#define EXPORTED __attribute__((visibility("default")))

// The tensor that owns the memory.
static inline struct ggml_tensor *root_of(const struct ggml_tensor *tensor) {
    return tensor->view_src ? tensor->view_src : (struct ggml_tensor *)tensor;
}

static inline bool is_product(const struct ggml_tensor *node) {
    return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID;
}

// Views, batches with no rows and branches that were not chosen all compute nothing.
static inline bool is_idle(const struct ggml_tensor *node) {
    return ggml_op_is_empty(node->op) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE) ||
           ggml_is_empty(node);
}

// The place of the first node from `at` on that computes something, or else the graph's end.
static inline int next_working(const struct ggml_cgraph *graph, int at) {
    while (at < graph->n_nodes && is_idle(graph->nodes[at])) at++;
    return at;
}

// Moves to the next working node, if it has this operation.
static inline struct ggml_tensor *advance(const struct ggml_cgraph *graph, int *at,
                                          enum ggml_op op) {
    int next = next_working(graph, *at + 1);
    if (next == graph->n_nodes || graph->nodes[next]->op != op) return NULL;
    return graph->nodes[*at = next];
}

// Whether a fused step may leave a node unwritten, given that it stands in for so many readers.
static inline bool is_private(const struct ggml_cgraph *graph, int at, int readers) {
    return ggml_node_get_use_count(graph, at) == readers &&
           !(graph->nodes[at]->flags & GGML_TENSOR_FLAG_OUTPUT);
}

// `input` may be NULL.
static inline bool overlaps(const struct ggml_tensor *output, const struct ggml_tensor *input) {
    return input && (uintptr_t)output->data < (uintptr_t)input->data + ggml_nbytes(input) &&
           (uintptr_t)input->data < (uintptr_t)output->data + ggml_nbytes(output);
}

static inline bool has_float_rows(const struct ggml_tensor *tensor) {
    enum ggml_type type = tensor->type;
    return (type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16) &&
           tensor->nb[0] == ggml_type_size(type);
}

// The rest are for tensors that have float rows.
static inline nib_dtype dtype_of(const struct ggml_tensor *tensor) {
    if (tensor->type == GGML_TYPE_F32) return NIB_F32;
    return tensor->type == GGML_TYPE_F16 ? NIB_F16 : NIB_BF16;
}

static inline int64_t stride_of(const struct ggml_tensor *tensor, int axis) {
    return (int64_t)(tensor->nb[axis] / tensor->nb[0]);
}

// Views all the rows as one matrix. Returns false if they are not evenly spaced.
static inline bool as_matrix(const struct ggml_tensor *tensor, nib_matrix *matrix) {
    *matrix = (nib_matrix){tensor->data, dtype_of(tensor), 1, tensor->ne[0], tensor->ne[0]};
    bool even = true;
    for (int axis = 1; axis < GGML_MAX_DIMS; matrix->rows *= tensor->ne[axis++]) {
        if (tensor->ne[axis] == 1) continue;
        if (matrix->rows == 1) matrix->stride = stride_of(tensor, axis);
        even &= stride_of(tensor, axis) == matrix->rows * matrix->stride;
    }
    return even && matrix->stride >= matrix->columns;
}

#endif
