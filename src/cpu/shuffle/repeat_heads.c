#include "cpu/cpu.h"
#include "runtime/parallel.h"

#include <string.h>

enum { LEAST_BYTES = 256 << 10 };

// Either order writes each run of the source several times in a row.
struct job {
    const uint8_t *x;
    uint8_t *y;
    int64_t run_bytes, copies;
};

static void repeat_runs(const void *argument, int worker, nib_range runs) {
    (void)worker;
    struct job job = *(const struct job *)argument;
    for (int64_t run = runs.begin; run < runs.end; run++)
        for (int64_t copy = 0; copy < job.copies; copy++)
            memcpy(job.y + (run * job.copies + copy) * job.run_bytes, job.x + run * job.run_bytes,
                   (size_t)job.run_bytes);
}

nib_status nib_cpu_repeat_heads(nib_context *context, const nib_heads *x, const nib_heads *y,
                                nib_head_order order) {
    int64_t heads_per_run = order == NIB_TILED ? x->heads : 1;
    struct job job = {x->data, y->data, heads_per_run * x->head_bytes, y->heads / x->heads};
    int64_t portions = y->tokens * y->heads * y->head_bytes / LEAST_BYTES;
    nib_run_ranges(context, portions, x->tokens * x->heads / heads_per_run, repeat_runs, &job);
    return NIB_OK;
}
