// Packing from another layout, and the way back, with no whole copy as plain arrays. CPU only.
#ifndef NIB_OPS_STRIPS_H
#define NIB_OPS_STRIPS_H

#include "ops/regions.h"
#include "runtime/strips.h"

// `outside` is the memory that `move` reads or writes.
nib_status nib_fill_by_strips(nib_context *context, nib_weight *weight, const struct strips *strips,
                              struct region outside);
nib_status nib_read_by_strips(nib_context *context, const nib_weight *weight,
                              const struct strips *strips, struct region outside);

#endif
