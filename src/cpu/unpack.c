#include "cpu/cpu.h"
#include "runtime/parallel.h"

static void unpack_panels(const void *argument, int worker, nib_range panels) {
    (void)worker;
    const struct unpack_job *job = argument;
    for (int64_t panel = panels.begin; panel < panels.end; panel++)
        job->weight->tier->unpack_panel(job, panel);
}

void nib_cpu_unpack(const nib_context *context, const struct unpack_job *job) {
    int workers = nib_workers_for(context, job->to.rows * job->to.columns, LEAST_ELEMENTS);
    nib_run_ranges(context, workers, job->weight->panels, unpack_panels, job);
}
