// Spreads work on a quantized array over the threads, each with scratch of its own.
#ifndef NIB_CPU_SWEEP_H
#define NIB_CPU_SWEEP_H

#include "cpu/cpu.h"

// Work that comes in equal items, so many to an expert.
struct sweep {
    void (*step)(const struct sweep *sweep, int64_t expert, int64_t item, void *scratch);
    const struct tier *tier;
    const struct view *view;
    const void *job;
    int64_t items, scratch_bytes; // per expert; per worker
    uint8_t *scratch;
};

// The workers' scratch comes after `kept` bytes for the caller.
nib_status nib_reserve_sweep(nib_context *context, struct sweep *sweep, int64_t kept);

void nib_run_sweep(const nib_context *context, const struct sweep *sweep);

#endif
