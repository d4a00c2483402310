// Writes layers as plain floats.
#ifndef NIB_REWRITE_EXPAND_H
#define NIB_REWRITE_EXPAND_H

#include "rewrite/job.h"

struct expansion {
    struct matrix matrix;
    const nib_layer *up;        // a stack whose rows are joined to those of `matrix`, or NULL
    bool alternates;            // between their rows, which only a transposed tensor may
    const nib_tensor *divisors; // one for each input, or NULL
    int64_t experts;            // 0 for one matrix
    nib_dtype dtype;
    bool transposed;
};

// Adds the values as the float tensor `name`.
nib_status nib_add_expansion(struct job *job, const char *name, struct expansion expansion);

// Adds the biases of the same stacks as the tensor `name`, if they have any.
nib_status nib_add_stacked_bias(struct job *job, const char *name, struct expansion expansion);

#endif
