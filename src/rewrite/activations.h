// Carries the quantization of activations and of the KV cache into another convention.
#ifndef NIB_REWRITE_ACTIVATIONS_H
#define NIB_REWRITE_ACTIVATIONS_H

#include "rewrite/job.h"

// Whether a tensor that is no part of a weight serves such quantization.
bool nib_is_activation_tensor(const nib_tensor *tensor, const struct declared *declared);

// Decides target->activations, and adds the tensor of a static scale. It may change the format
// in target->stored, so it comes before that is planned.
nib_status nib_carry_input_scale(struct job *job, struct target *target,
                                 const struct declared *declared);

// Adds such a tensor under its new name, unless nib_carry_input_scale has, or else refuses.
nib_status nib_carry_tensor(struct job *job, const nib_tensor *tensor,
                            const struct declared *declared);

#endif
