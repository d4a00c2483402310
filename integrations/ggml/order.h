// Readies a split of a graph for fusing, before ggml gives its tensors memory.
#ifndef NIB_GGML_ORDER_H
#define NIB_GGML_ORDER_H

#include "tensors.h"

void order_graph(ggml_backend_t backend, struct ggml_cgraph *graph,
                 struct ggml_backend_graph_optimize_params *allocator);

#endif
