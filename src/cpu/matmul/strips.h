// Packs a weight, or reads it back, through a strip of plain arrays for each panel.
#ifndef NIB_CPU_MATMUL_STRIPS_H
#define NIB_CPU_MATMUL_STRIPS_H

#include "cpu/matmul/weight.h"
#include "runtime/strips.h"

nib_status nib_cpu_fill_by_strips(nib_context *context, nib_weight *weight,
                                  const struct strips *strips);
nib_status nib_cpu_read_by_strips(nib_context *context, const nib_weight *weight,
                                  const struct strips *strips);

// The inverse of pack_panel, for a job whose piece is of one expert and within one panel. The
// global scale is left out.
void nib_cpu_read_panel(const struct pack_job *job);

#endif
