// The figures that are taken from weights: their range, their soundness and their error.
#ifndef NIB_REWRITE_MEASURE_H
#define NIB_REWRITE_MEASURE_H

#include "rewrite/crew.h"

// The bits of the largest magnitude in a compact matrix, as an f32. NaN is above infinity.
int32_t nib_largest_magnitude(const nib_context *context, const nib_matrix *matrix);

// Counts the scales, offsets and global scale that are NaN or infinite, in a view of one expert.
nib_status nib_count_bad_scales(nib_context *context, const nib_quantized *quantized,
                                int64_t *count);

// Both are compact f32 matrices of one shape.
void nib_add_energy(struct energy *energy, const nib_matrix *values, const nib_matrix *originals);

// Compares evenly spaced runs of rows, or all those of a small matrix.
nib_status nib_estimate_error(struct worker *worker, const nib_matrix *floats,
                              const nib_quantized *quantized, struct energy *energy);

#endif
