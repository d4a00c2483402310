// Expands some inputs of a packed panel. Outputs lie across lanes, so the result is transposed.
#ifndef NIB_CPU_KERNELS_UNPACK_H
#define NIB_CPU_KERNELS_UNPACK_H

#include "cpu/kernels/single.h"

INLINE void unpack_as(int element, const struct unpack_job *job, int64_t panel) {
    const nib_weight *weight = job->weight;
    const struct layout *layout = layout_of(weight, 0, NIB_ACCURATE);
    const struct header_type type = header_type_of(element, FORM_SHORTS, weight);
    const uint8_t *data = panel_of(weight, 0, panel);
    for (int64_t row = 0; row < job->to.rows; row++) {
        struct input_place place = place_of(layout, element_bits(element), job->first_input + row);
        UNROLLED_FOR (v, PANEL_VECTORS) {
            int64_t output = panel * PANEL + v * LANES;
            if (output >= weight->rows) continue;
            struct single single = read_single(element, type, data, place, v);
            vfloat values = single.code * code_worth(element) * single.scale;
            store_floats(matrix_at(&job->to, row, output), job->to.dtype, weight->rows - output,
                         values * as_float(load(weight->multipliers + output)));
        }
    }
}

static void unpack_panel(const struct unpack_job *job, int64_t panel) {
    UNROLLED_FOR (element, WIDENED)
        if (job->weight->format.element == (nib_element)element) unpack_as(element, job, panel);
}

#endif
