// AWQ's `act.scales`: in some models, each output of an MLP's activation is divided by one of
// these.
#ifndef NIB_REWRITE_DIVISORS_H
#define NIB_REWRITE_DIVISORS_H

#include "rewrite/job.h"

bool nib_is_activation_divisor(const nib_tensor *tensor);

// Those of the layer's inputs, or NULL.
const nib_tensor *nib_divisors_of(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Gives the output those that it can hold, and ones where transformers looks for any. Refuses those
// that it can neither hold, fold into floats, nor do without.
nib_status nib_add_divisors(struct job *job);

nib_status nib_check_divisors_for_vllm(struct job *job);

#endif
