// Spreads work over the context's threads. All floating-point work runs under these calls, which
// give it IEEE defaults whatever rounding and flush-to-zero modes its thread had.
#ifndef NIB_RUNTIME_PARALLEL_H
#define NIB_RUNTIME_PARALLEL_H

#include "runtime/context.h"
#include "runtime/numbers.h"

int nib_count_processors(void);

// As many workers, up to the context's threads, as get `least_each` of `work`; at least one.
int nib_workers_for(const nib_context *context, int64_t work, int64_t least_each);

// From one worker's scratch to the next. Hardware prefetchers run far past the end of an array, and
// without a gap they take lines from the neighbour, which can halve the speed of both.
static inline int64_t worker_stride(int64_t bytes) {
    return round_up(bytes, CACHE_LINE) + (32 << 10);
}

// Runs task(argument, worker) once for each worker, in any order and perhaps one after another.
void nib_run_workers(const nib_context *context, int workers, nib_task *task, void *argument);

typedef void range_task(const void *argument, int worker, nib_range range);

enum { RANGE_GRAIN = 4 }; // ranges are multiples of this until a share is nearly done

// Covers [0, ends[workers - 1]) with ranges. Each worker goes through its own share in order, which
// keeps its reads one long stream, and then helps with the others'.
void nib_run_shares(const nib_context *context, int workers, const int64_t *ends, range_task *task,
                    const void *argument);

// The same, with equal shares of [0, count).
void nib_run_ranges(const nib_context *context, int workers, int64_t count, range_task *task,
                    const void *argument);

#endif
