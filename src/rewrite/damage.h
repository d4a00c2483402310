// Finds the values that no sound model holds: NaN, and infinity outside masks and bounds.
#ifndef NIB_REWRITE_DAMAGE_H
#define NIB_REWRITE_DAMAGE_H

#include "runtime/context.h"

#include <nibblas/checkpoint.h>

// Whether a tensor's name is that of a mask or a bound.
bool nib_may_be_infinite(const char *name);

// Counts them in some whole elements of a tensor, which is judged by its name, dtype and layer.
int64_t nib_count_damage(const nib_tensor *tensor, const void *data, int64_t bytes);

// Fails if there are any.
nib_status nib_refuse_damage(nib_context *context, const nib_tensor *tensor, const void *data,
                             int64_t bytes);

// Counts the FP8 codes that are NaN, in a view of one expert.
nib_status nib_count_bad_codes(nib_context *context, const nib_quantized *quantized,
                               int64_t *count);

// Counts the scales, offsets and global scale that are NaN or infinite, in such a view.
nib_status nib_count_bad_scales(nib_context *context, const nib_quantized *quantized,
                                int64_t *count);

#endif
