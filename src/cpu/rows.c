// Looks up rows of an embedding. A packed row goes back to plain arrays on its way.
#include "cpu/matmul/strips.h"
#include "cpu/quantize/dequantize.h"
#include "cpu/sweep.h"
#include "format/planes.h"

#include <math.h>
#include <string.h>

struct job {
    const struct lookup *lookup;
    struct view row;    // the shape of one packed row
    struct view padded; // the same in whole blocks, which is how a panel is read
};

// With no stride, whichever row is dequantized lands in this one.
static nib_matrix target_of(const struct lookup *lookup, int64_t index) {
    return (nib_matrix){matrix_at(&lookup->y, index, 0), lookup->y.dtype, 1, lookup->y.columns, 0};
}

static void dequantize_row(const struct sweep *sweep, int64_t unused, int64_t index,
                           void *scratch) {
    (void)unused;
    const struct lookup *lookup = sweep->job;
    nib_matrix target = target_of(lookup, index);
    int64_t id = lookup->ids[index];
    nib_expand_rows(sweep->tier, lookup->source, 0, (nib_range){id, id + 1}, &target, scratch);
}

static nib_status sweep_ids(nib_context *context, const struct lookup *lookup, struct sweep sweep) {
    struct view shape = {
        .arrays = {.experts = 1, .rows = lookup->y.rows, .columns = lookup->y.columns}};
    sweep.view = &shape;
    sweep.items = lookup->y.rows;
    TRY(nib_reserve_sweep(context, &sweep, 0));
    nib_run_sweep(context, &sweep);
    return NIB_OK;
}

nib_status nib_cpu_dequantize_rows(nib_context *context, const struct lookup *lookup) {
    return sweep_ids(context, lookup,
                     (struct sweep){dequantize_row, context->tier, .job = lookup,
                                    .scratch_bytes = nib_expanding_bytes(lookup->source, 1)});
}

// Only for weights that cannot be read back, since it decodes all of the row's panel.
static void unpack_row(const struct cpu_weight *weight, int64_t id, float *values) {
    int64_t width = panel_width(weight->tier), columns = weight->common.columns;
    struct cpu_weight panel = *weight;
    panel.data = panel_of(weight, 0, id / width);
    panel.multipliers += id - id % width;
    panel.common.rows = id % width + 1;
    nib_matrix transposed = {values, NIB_F32, columns, panel.common.rows, width};
    weight->tier->unpack_panel(&(struct unpack_job){.weight = &panel.common, .to = transposed}, 0);
    for (int64_t k = 0; k < columns; k++) values[k] = values[k * width + id % width];
}

static bool reads_back(const nib_weight *weight) {
    return !weight->has_g_idx && !weight->column_phase && !weight->section_count;
}

static void gather_row(const struct sweep *sweep, int64_t unused, int64_t index, void *scratch) {
    (void)unused;
    const struct job *job = sweep->job;
    nib_matrix target = target_of(job->lookup, index);
    int64_t id = job->lookup->ids[index];
    struct cpu_weight *weight = cpu_weight_of(section_at(job->lookup->weight, &id));
    if (isnan(weight->multipliers[id])) {
        memset(target.data, 0xFF, (size_t)(target.columns * dtype_bytes(target.dtype)));
    } else if (reads_back(job->lookup->weight)) {
        struct view row = job->row;
        nib_place_planes(&job->padded, scratch, &row.arrays);
        if (row.arrays.global_scale) row.arrays.global_scale = &weight->multipliers[id];
        nib_cpu_read_panel(&(struct pack_job){&weight->common, &row, 0, id});
        nib_expand_rows(sweep->tier, &row, 0, (nib_range){0, 1}, &target,
                        (uint8_t *)scratch + job->padded.sizes.placed_bytes);
    } else {
        unpack_row(weight, id, scratch);
        sweep->tier->quantize->convert(target.data, target.dtype, scratch, NIB_F32, target.columns);
    }
}

static struct view row_view(const nib_weight *weight, int64_t columns) {
    nib_dtype dtype = weight->scale_type <= SCALE_BF16 ? (nib_dtype)weight->scale_type : NIB_F32;
    struct view row = {
        .arrays = {weight->format_name, .rows = 1, columns, .experts = 1, .scale_dtype = dtype},
        .format = weight->format};
    (void)nib_measure_view(&row);
    return row;
}

nib_status nib_cpu_gather_rows(nib_context *context, const struct lookup *lookup) {
    const nib_weight *weight = lookup->weight;
    const struct tier *tier = cpu_weight_of(weight)->tier;
    int64_t whole = round_up(weight->columns, (int64_t)DIVIDED_BLOCK_UNITS * UNIT);
    struct job job = {lookup, row_view(weight, weight->columns), row_view(weight, whole)};
    int64_t bytes = reads_back(weight)
                        ? (int64_t)job.padded.sizes.placed_bytes + nib_expanding_bytes(&job.row, 1)
                        : weight->columns * panel_width(tier) * 4;
    return sweep_ids(context, lookup,
                     (struct sweep){gather_row, tier, .job = &job, .scratch_bytes = bytes});
}
