// Makes a tile from rows that were each prepared as a tile of their own.
#ifndef NIB_CPU_MATMUL_INTERLEAVE_H
#define NIB_CPU_MATMUL_INTERLEAVE_H

#include "cpu/matmul/plan.h"

// Copies some segments of `source`, which has one row, to be a row of one of the plan's tiles.
void nib_cpu_interleave_row(const struct plan *plan, struct tile_input source, int64_t tile,
                            int row, nib_range segments);

#endif
