// Act-order. Some outputs at a time go to GPTQ's order, where moving an input is the same shift
// in every word of a line.
#include "layouts/permute.h"
#include "runtime/parallel.h"

#include <inttypes.h>

enum { LEAST_CODES = 512 << 10 }; // worth a thread

struct job {
    const struct tier *tier;
    struct permutation in, out; // of one strip, with no data for the strip itself
    struct route in_route, out_route;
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
        nib_follow_route(&job->in_route, &in);
        job->tier->gather_inputs(in.to.bits, out.from.data, in.to.data, job->order,
                                 in.to.size.column);
        nib_follow_route(&job->out_route, &out);
    }
}

static int workers_for(const nib_context *context, const struct side *to) {
    return (int)smaller(nib_workers_for(context, to->size.row * to->size.column, LEAST_CODES),
                        divide_up(to->size.row, GATHERED_ROWS));
}

size_t nib_reorder_scratch(const nib_context *context, const struct side *to) {
    return (size_t)(workers_for(context, to) * worker_stride(2 * strip_for(to).expert_bytes));
}

void nib_reorder_columns(const nib_context *context, const struct permutation *permutation,
                         const int32_t *order, uint8_t *scratch) {
    const struct side *to = &permutation->to;
    struct side strip = strip_for(to);
    struct job job = {.tier = context->tier,
                      .in = {permutation->from, strip, 1, 0},
                      .out = {strip, *to, 1, 0},
                      .order = order,
                      .scratch = scratch,
                      .scratch_bytes = worker_stride(2 * strip.expert_bytes)};
    nib_plan_route(context->tier, &job.in, &job.in_route);
    nib_plan_route(context->tier, &job.out, &job.out_route);
    nib_run_ranges(context, workers_for(context, to), divide_up(to->size.row, GATHERED_ROWS),
                   reorder_strips, &job);
}

nib_status nib_invert_order(nib_context *context, const int32_t *order, int64_t count,
                            int32_t *inverse) {
    for (int64_t k = 0; k < count; k++) inverse[k] = -1;
    for (int64_t k = 0; k < count; k++) {
        REQUIRE(context, order[k] >= 0 && order[k] < count && inverse[order[k]] < 0,
                "perm[%" PRId64 "] is %" PRId32 "; it must name each of the %" PRId64
                " inputs once",
                k, order[k], count);
        inverse[order[k]] = (int32_t)k;
    }
    return NIB_OK;
}
