// What the convention allows, but transformers 5.27 or vLLM 0.36 does not load as it was meant.
#ifndef NIB_REWRITE_LOADERS_H
#define NIB_REWRITE_LOADERS_H

#include "rewrite/job.h"

// Sets the job's `for_transformers` and `for_vllm` from its options.
nib_status nib_choose_loaders(struct job *job);

// Adjusts a finished plan so that those load it, or refuses it.
nib_status nib_suit_loaders(struct job *job);

// Whether the experts that transformers joins as it loads them are all float.
bool nib_joins_only_floats(const struct job *job);

// Whether transformers fails on layers of this format if they stay packed until the first pass.
bool nib_must_expand_at_once(const struct job *job, const nib_format *format);

#endif
