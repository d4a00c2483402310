// Where the values of a quantized layer go as floats, under the names that the model's loaders
// read.
#ifndef NIB_REWRITE_FLOATS_H
#define NIB_REWRITE_FLOATS_H

#include "rewrite/job.h"

// With a `reason`, the layer stays exact beside quantized ones. Without, it is rounded to bf16.
nib_status nib_expand_layer(struct job *job, const nib_layer *layer, const char *reason);

// Whether a float output has this stack, or this expert's, joined anew with its biases.
bool nib_is_restacked(const struct job *job, const nib_layer *layer);

// Takes each of a block's three stacks in turn.
nib_status nib_restack(struct job *job, const nib_layer *stack);

#endif
