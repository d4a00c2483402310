// The figures that are taken from weights: their range and their error.
#ifndef NIB_REWRITE_MEASURE_H
#define NIB_REWRITE_MEASURE_H

#include "model/experts.h"
#include "rewrite/damage.h"
#include "rewrite/workers.h"

// The bits of the largest magnitude in a compact matrix, as an f32. NaN is above infinity.
int32_t nib_largest_magnitude(const nib_context *context, const nib_matrix *matrix);

// Adds to the piece's energy, for those of its rows that are in `own`.
nib_status nib_compare_piece(struct worker *worker, struct piece *piece, const struct matrix *own,
                             const struct matrix *original);

// Compares a sample of the rows, or all those of a small matrix.
nib_status nib_estimate_error(struct worker *worker, const nib_matrix *floats,
                              const nib_quantized *quantized, struct energy *energy);

#endif
