// Act-order. Some outputs at a time go to GPTQ's order, where moving an input is the same shift
// in every word of a line.
#include "cpu/shuffle/permute.h"
#include "runtime/parallel.h"

enum { LEAST_CODES = 512 << 10 }; // worth a thread

struct job {
    const struct tier *tier;
    struct permutation in, out; // of one strip, with no data for the strip itself
    struct shuffle_plan in_plan, out_plan;
    const int32_t *order;
    uint8_t *scratch;
    int64_t scratch_bytes; // per worker
};

static struct side strip_for(const struct side *side) {
    return compact_side(side->bits == 4 ? GPTQ_4BIT : GPTQ_8BIT, side->bits,
                        (struct place){GATHERED_ROWS, side->size.column}, NULL);
}

static void reorder_strips(const void *argument, int worker, nib_range strips) {
    const struct job *job = argument;
    for (int64_t strip = strips.begin; strip < strips.end; strip++) {
        struct permutation in = job->in, out = job->out;
        in.from = rows_of_side(in.from, strip * GATHERED_ROWS, GATHERED_ROWS);
        out.to = rows_of_side(out.to, strip * GATHERED_ROWS, GATHERED_ROWS);
        in.to.data = job->scratch + worker * job->scratch_bytes;
        out.from.data = in.to.data + in.to.expert_bytes;
        nib_run_shuffle(&job->in_plan, &in);
        job->tier->shuffle->gather_inputs(in.to.bits, out.from.data, in.to.data, job->order,
                                          in.to.size.column);
        nib_run_shuffle(&job->out_plan, &out);
    }
}

static int workers_for(const nib_context *context, const struct side *to) {
    return (int)smaller(nib_workers_for(context, to->size.row * to->size.column, LEAST_CODES),
                        divide_up(to->size.row, GATHERED_ROWS));
}

size_t nib_cpu_reorder_scratch(const nib_context *context, const struct side *to) {
    return (size_t)(workers_for(context, to) * worker_stride(2 * strip_for(to).expert_bytes));
}

void nib_cpu_reorder_columns(const nib_context *context, const struct permutation *permutation,
                             const int32_t *order, uint8_t *scratch) {
    const struct side *to = &permutation->to;
    struct side strip = strip_for(to);
    struct job job = {.tier = context->tier,
                      .in = {permutation->from, strip, 1, 0},
                      .out = {strip, *to, 1, 0},
                      .order = order,
                      .scratch = scratch,
                      .scratch_bytes = worker_stride(2 * strip.expert_bytes)};
    nib_plan_shuffle(context->tier, &job.in, &job.in_plan);
    nib_plan_shuffle(context->tier, &job.out, &job.out_plan);
    nib_run_ranges(context, to->size.row * to->size.column / LEAST_CODES,
                   divide_up(to->size.row, GATHERED_ROWS), reorder_strips, &job);
}
