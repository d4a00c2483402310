// Expands some inputs of a packed panel. Outputs lie across lanes, so the result is transposed.
#ifndef NIB_CPU_MATMUL_KERNELS_UNPACK_H
#define NIB_CPU_MATMUL_KERNELS_UNPACK_H

#include "cpu/matmul/kernels/column.h"

static void unpack_panel(const struct unpack_job *job, int64_t panel) {
    const struct cpu_weight *weight = cpu_weight_of(job->weight);
    const struct layout *layout = layout_of(weight, 0, NIB_ACCURATE);
    const float worth = code_worth(weight->common.format.element);
    const uint8_t *data = panel_of(weight, 0, panel);
    for (int64_t row = 0; row < job->to.rows; row++) {
        struct input_place place = input_place_of(weight, layout, job->first_input + row);
        for (int v = 0; v < PANEL_VECTORS; v++) {
            int64_t output = panel * PANEL + v * LANES;
            if (output >= weight->common.rows) continue;
            struct column column = read_column(weight, data, place, v);
            vfloat values = column.code * worth * column.scale;
            store_floats(matrix_at(&job->to, row, output), job->to.dtype,
                         weight->common.rows - output,
                         values * as_float(load(weight->multipliers + output)));
        }
    }
}

#endif
