#include "cpu/sweep.h"

#include "runtime/parallel.h"

static int64_t elements_of(const struct view *view) {
    return view->arrays.experts * view->arrays.rows * view->arrays.columns;
}

static void run_items(const void *argument, int worker, nib_range items) {
    const struct sweep *sweep = argument;
    for (int64_t i = items.begin; i < items.end; i++)
        sweep->step(sweep, i / sweep->items, i % sweep->items,
                    sweep->scratch + worker * sweep->scratch_bytes);
}

nib_status nib_reserve_sweep(nib_context *context, struct sweep *sweep, int64_t kept) {
    int64_t workers = smaller(nib_workers_for(context, elements_of(sweep->view), LEAST_ELEMENTS),
                              sweep->view->arrays.experts * sweep->items);
    sweep->scratch_bytes = worker_stride(sweep->scratch_bytes);
    kept = round_up(kept, CACHE_LINE);
    TRY(nib_reserve_scratch(context, (size_t)(kept + workers * sweep->scratch_bytes)));
    sweep->scratch = (uint8_t *)context->scratch + kept;
    return NIB_OK;
}

void nib_run_sweep(const nib_context *context, const struct sweep *sweep) {
    nib_run_ranges(context, elements_of(sweep->view) / LEAST_ELEMENTS,
                   sweep->view->arrays.experts * sweep->items, run_items, sweep);
}
