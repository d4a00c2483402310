// Spreads packing and unpacking over the threads.
#include "cpu/matmul/margins.h"
#include "cpu/sweep.h"
#include "runtime/parallel.h"

static void pack_panel(const struct sweep *sweep, int64_t expert, int64_t panel, void *scratch) {
    const struct pack_job *job = sweep->job;
    sweep->tier->pack_panel(job, expert, job->first_row / panel_width(sweep->tier) + panel,
                            scratch);
}

static struct sweep pack_sweep(const struct pack_job *job) {
    const struct view *piece = job->piece;
    const struct tier *tier = cpu_weight_of(job->weight)->tier;
    int64_t width = panel_width(tier);
    int64_t panels = divide_up(job->first_row % width + piece->arrays.rows, width);
    // The longest plane of `lanes` rows, with a lead and whole units and vectors.
    int64_t row_bytes = larger(piece->sizes.code_row_bytes, group_count(piece) * 4) + 128;
    return (struct sweep){pack_panel, tier, piece, job, panels, row_bytes * tier->lanes, NULL};
}

static void find_margins(const struct sweep *sweep, int64_t expert, int64_t unused, void *scratch) {
    (void)unused;
    const struct pack_job *job = sweep->job;
    nib_cpu_find_margins(cpu_weight_of(job->weight), job->first_expert + expert, scratch);
}

static struct sweep margin_sweep(const struct pack_job *job) {
    int64_t bytes = nib_cpu_margin_scratch(cpu_weight_of(job->weight));
    return (struct sweep){find_margins, cpu_weight_of(job->weight)->tier, job->piece, job, 1, bytes,
                          NULL};
}

nib_status nib_cpu_reserve_for_pack(nib_context *context, const struct pack_job *job) {
    struct cpu_weight plan = {.common = *job->weight};
    TRY(nib_cpu_plan_panels(context, job->piece, &plan));
    struct pack_job planned = {.weight = &plan.common, .piece = job->piece};
    struct sweep packing = pack_sweep(&planned), judging = margin_sweep(&planned);
    TRY(nib_reserve_sweep(context, &packing, 0));
    return nib_reserve_sweep(context, &judging, 0);
}

nib_status nib_cpu_pack(nib_context *context, const struct pack_job *job) {
    struct sweep packing = pack_sweep(job), judging = margin_sweep(job);
    TRY(nib_reserve_sweep(context, &packing, 0));
    TRY(nib_reserve_sweep(context, &judging, 0));
    packing.scratch = judging.scratch; // which the second call may have moved
    nib_run_sweep(context, &packing);
    nib_range outputs = {job->first_row, job->first_row + job->piece->arrays.rows};
    if (nib_cpu_moves_margins(cpu_weight_of(job->weight), outputs))
        nib_run_sweep(context, &judging);
    return NIB_OK;
}

static void unpack_panels(const void *argument, int worker, nib_range panels) {
    (void)worker;
    const struct unpack_job *job = argument;
    for (int64_t panel = panels.begin; panel < panels.end; panel++)
        cpu_weight_of(job->weight)->tier->unpack_panel(job, panel);
}

void nib_cpu_unpack(const nib_context *context, const struct unpack_job *job) {
    int64_t portions = job->to.rows * job->to.columns / LEAST_ELEMENTS;
    nib_run_ranges(context, portions, cpu_weight_of(job->weight)->panels, unpack_panels, job);
}
