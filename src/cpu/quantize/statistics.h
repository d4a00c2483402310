// Turns an expert's importance or second moments into what the rounding loop takes.
#ifndef NIB_CPU_QUANTIZE_STATISTICS_H
#define NIB_CPU_QUANTIZE_STATISTICS_H

#include "cpu/cpu.h"
#include "runtime/arena.h"

struct preparation {
    const nib_context *context;
    const struct view *target;
    const nib_quantize_options *options;
    float *importance, *factor;
    int32_t *order;
    uint64_t *keys;
};

void nib_lay_out_preparation(struct preparation *preparation, struct arena *arena);

// The result has no importance if the statistics tell nothing, and a plain search serves best.
// It must run under nib_run_workers.
struct statistics nib_prepare_statistics(const struct preparation *preparation, int64_t expert);

#endif
