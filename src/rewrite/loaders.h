// What the convention allows, but transformers 5.27 or vLLM 0.36 does not load as it was meant.
#ifndef NIB_REWRITE_LOADERS_H
#define NIB_REWRITE_LOADERS_H

#include "rewrite/job.h"

// Adjusts a finished plan so that the job's loaders read it, or refuses it.
nib_status nib_suit_loaders(struct job *job);

// Whether the experts that transformers joins as it loads them are all float.
bool nib_joins_only_floats(const struct job *job);

#endif
