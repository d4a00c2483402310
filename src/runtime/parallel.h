// Spreads work over the context's threads. All floating-point work runs under these calls, which
// give it IEEE defaults whatever rounding and flush-to-zero modes its thread had.
#ifndef NIB_RUNTIME_PARALLEL_H
#define NIB_RUNTIME_PARALLEL_H

#include "runtime/context.h"
#include "runtime/numbers.h"

int nib_count_processors(void);

// Work is measured in portions: each takes a few microseconds, and two are worth starting a team.

// The most workers that share `work`, of which a portion is `least_each`. Scratch is sized by this.
int nib_workers_for(const nib_context *context, int64_t work, int64_t least_each);

// The threads that other work leaves free at present; see runtime/contention.h.
int nib_free_threads(const nib_context *context);

// As nib_workers_for, but only the free threads share work that is short.
int nib_workers_now(const nib_context *context, int64_t portions);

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

// The same, with equal shares of [0, count) for the workers that its portions are worth now.
void nib_run_ranges(const nib_context *context, int64_t portions, int64_t count, range_task *task,
                    const void *argument);

#endif
