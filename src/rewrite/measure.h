// Reading parts of layers on a worker, and the figures that are taken from them.
#ifndef NIB_REWRITE_MEASURE_H
#define NIB_REWRITE_MEASURE_H

#include "rewrite/crew.h"

// Takes some rows of one expert out of resident memory. Where those are spread over the layer's
// tensors, the last rows do it for all.
void nib_forget_part(const nib_layer *layer, const nib_part *part);

nib_status nib_read_part(struct worker *worker, const nib_layer *layer, const nib_part *part,
                         nib_quantized *quantized);

// The values of a part of one expert, compact. They are the mapped bytes if those will do.
nib_status nib_part_floats(struct worker *worker, const nib_layer *layer, const nib_part *part,
                           nib_dtype dtype, nib_matrix *floats);

// The dtype of a layer that is not quantized.
nib_dtype nib_layer_dtype(const nib_layer *layer);

// The bits of the largest magnitude in a compact matrix, as an f32. NaN is above infinity.
int32_t nib_largest_magnitude(const nib_matrix *matrix);

// Counts the scales, offsets and global scale that are NaN or infinite, in a view of one expert.
nib_status nib_count_bad_scales(nib_context *context, const nib_quantized *quantized,
                                int64_t *count);

// Both are compact f32 matrices of one shape.
void nib_add_energy(struct energy *energy, const nib_matrix *values, const nib_matrix *originals);

#endif
