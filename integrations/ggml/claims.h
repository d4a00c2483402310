// Which of a graph's nodes the back end asks ggml's scheduler for.
#ifndef NIB_GGML_CLAIMS_H
#define NIB_GGML_CLAIMS_H

#include "steps.h"

// Whether it does a few operations for each value that it reads or writes.
bool is_light(const struct ggml_tensor *node);

bool claims_node(const struct stream *stream, const struct ggml_tensor *node);

// Whether a node reads or writes a weight that is packed.
bool touches_packed(const struct ggml_tensor *node);

#endif
