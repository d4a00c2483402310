// From sums to outputs: the outliers' products, the multipliers and the bias.
#ifndef NIB_CPU_MATMUL_KERNELS_FINISH_H
#define NIB_CPU_MATMUL_KERNELS_FINISH_H

#include "cpu/matmul/kernels/column.h"

enum { OUTPUTS_AHEAD = 256 }; // bytes

// Each weight is decoded whole before it meets its outlier, so that a zero weight adds nothing.
INLINE void add_outlier(const struct cpu_weight *weight, const uint8_t *panel,
                        struct outlier outlier, vfloat *sums) {
    vfloat value = splat(outlier.value * code_worth(weight->common.format.element));
    for (int v = 0; v < PANEL_VECTORS; v++) {
        struct column column = read_column(weight, panel, outlier.place, v);
        sums[v] = weight->common.format.zero == NIB_ZERO_OFFSET
                      ? fused(column.code, value, sums[v])
                      : fused(column.code * value, column.scale, sums[v]);
    }
}

__attribute__((noinline)) static void add_outliers(const struct cpu_weight *weight,
                                                   const uint8_t *panel,
                                                   const struct row_state *state, vfloat *sums) {
    for (int64_t i = 0; i < state->outlier_count; i++)
        add_outlier(weight, panel, state->outliers[i], sums);
}

static void multiply_floats(const struct cpu_weight *weight, int64_t expert, int64_t panel,
                            const float *floats, float *totals) {
    const struct layout *layout = layout_of(weight, expert, NIB_ACCURATE);
    vfloat sums[PANEL_VECTORS] = {0};
    for (int64_t k = 0; k < weight->common.columns; k++)
        add_outlier(weight, panel_of(weight, expert, panel),
                    (struct outlier){input_place_of(weight, layout, k), floats[k]}, sums);
    memcpy(totals, sums, sizeof sums);
}

// `count` outputs of the panel exist. A negative zero is the bias that changes nothing.
INLINE void finish_as(nib_dtype dtype, const struct finish_job *job, int64_t count) {
    const int64_t panel = job->panel;
    vfloat *sums = (vfloat *)job->sums;
    const struct cpu_weight *weight = job->weight;
    const float *stored = weight->multipliers + (job->expert * weight->panels + panel) * PANEL;
    vfloat multipliers[PANEL_VECTORS], biases[PANEL_VECTORS];
    UNROLLED_FOR (v, PANEL_VECTORS) {
        multipliers[v] = as_float(load(stored + v * LANES));
        __builtin_prefetch(stored + PANEL + v * LANES); // a short K would wait for the next panel's
        biases[v] = job->bias && count > v * LANES
                        ? load_floats(matrix_at(job->bias, job->expert, panel * PANEL + v * LANES),
                                      job->bias->dtype, count - v * LANES)
                        : splat(-0.0f);
    }
    const struct row_state *state = job->states, *end = state + job->rows;
    for (; state < end; state++, sums += SUMS_STRIDE) {
        if (state->outlier_count)
            add_outliers(weight, panel_of(weight, job->expert, panel), state, sums);
        uint8_t *y = (uint8_t *)state->y + panel * PANEL * dtype_bytes(dtype);
        // Hardware cannot follow a batch's hundreds of rows, and a short K waits for their lines.
        for (int64_t at = 0; at < PANEL * dtype_bytes(dtype); at += CACHE_LINE)
            __builtin_prefetch(y + OUTPUTS_AHEAD + at, 1, 2);
        UNROLLED_FOR (v, PANEL_VECTORS) {
            if (count > v * LANES)
                store_floats(y + v * LANES * dtype_bytes(dtype), dtype, count - v * LANES,
                             sums[v] * multipliers[v] * state->factor + biases[v]);
        }
    }
}

static void finish(const struct finish_job *job) {
    int64_t count = job->weight->common.rows - job->panel * PANEL;
    if (count < PANEL)
        finish_as(job->dtype, job, count);
    else if (job->dtype == NIB_F32)
        finish_as(NIB_F32, job, PANEL);
    else if (job->dtype == NIB_F16)
        finish_as(NIB_F16, job, PANEL);
    else
        finish_as(NIB_BF16, job, PANEL);
}

#endif
