// Expands rows of plain arrays to floats.
#ifndef NIB_CPU_QUANTIZE_DEQUANTIZE_H
#define NIB_CPU_QUANTIZE_DEQUANTIZE_H

#include "cpu/tiers/tier.h"

// On this thread. It takes several rows only if no plane has gaps between them.
void nib_expand_rows(const struct tier *tier, const struct view *source, int64_t expert,
                     nib_range rows, const nib_matrix *weights, void *scratch);

// The scratch that it needs.
int64_t nib_expanding_bytes(const struct view *source, int64_t rows);

#endif
