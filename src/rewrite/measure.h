// The figures that are taken from weights: their range and their error.
#ifndef NIB_REWRITE_MEASURE_H
#define NIB_REWRITE_MEASURE_H

#include "rewrite/damage.h"
#include "rewrite/workers.h"

// The bits of the largest magnitude in a compact matrix, as an f32. NaN is above infinity.
int32_t nib_largest_magnitude(const nib_context *context, const nib_matrix *matrix);

// Both are compact f32 matrices of one shape.
void nib_add_energy(struct energy *energy, const nib_matrix *values, const nib_matrix *originals);

// Compares a sample of the rows, or all those of a small matrix. All the arrays are compact.
nib_status nib_estimate_error(struct worker *worker, const nib_matrix *floats,
                              const nib_quantized *quantized, struct energy *energy);

#endif
