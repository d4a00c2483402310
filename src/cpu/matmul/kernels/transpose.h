// Turns a few inputs of a packed weight into plain rows of its transpose.
#ifndef NIB_CPU_MATMUL_KERNELS_TRANSPOSE_H
#define NIB_CPU_MATMUL_KERNELS_TRANSPOSE_H

#include "cpu/matmul/kernels/column.h"

enum { GROUP_VECTORS = TRANSPOSED_GROUP / LANES };

// The values of UNIT inputs, for one vector of outputs. Inputs past the last repeat it.
static void read_inputs(const struct output_block *job, int64_t first_input, int64_t output,
                        vfloat values[UNIT]) {
    const struct cpu_weight *weight = cpu_weight_of(job->weight);
    const struct layout *layout = layout_of(weight, job->expert, NIB_ACCURATE);
    const uint8_t *panel = panel_of(weight, job->expert, output / PANEL);
    const int vector = (int)(output % PANEL / LANES);
    const float worth = code_worth(weight->common.format.element);
    const vfloat multiplier =
        as_float(load(weight->multipliers + job->expert * weight->panels * PANEL + output));
    struct input_place place = input_place_of(weight, layout, first_input);
    if (layout->position_of || place.index) {
        for (int i = 0; i < UNIT; i++) {
            int64_t input = smaller(first_input + i, weight->common.columns - 1);
            struct column column =
                read_column(weight, panel, input_place_of(weight, layout, input), vector);
            values[i] = column.code * worth * column.scale * multiplier;
        }
        return;
    }
    const uint8_t *unit = panel + place.unit,
                  *next = panel + TRANSPOSED_GROUP / PANEL * weight->panel_bytes;
    __builtin_prefetch(next + place.header);
    for (int at = vector * CACHE_LINE; at < weight->common.format.bits * UNIT * PANEL / 8;
         at += PANEL_VECTORS * CACHE_LINE)
        __builtin_prefetch(next + place.unit + at);
    vfloat codes[UNIT] = {0};
    UNROLLED_FOR (element, ELEMENTS) {
        if (weight->common.format.element != (nib_element)element) continue;
        UNROLLED_FOR (i, UNIT) codes[i] = read_code_as_float(element, unit, vector, i);
    }
    const struct grid grid = read_grid(weight, panel, place, vector);
    const vfloat scale = column_of(weight, splat(0), grid).scale * worth * multiplier;
    UNROLLED_FOR (i, UNIT) codes[i] = column_of(weight, codes[i], grid).code;
    UNROLLED_FOR (i, UNIT) values[i] = codes[i] * scale;
}

// Of LANES rows from `row` on, whose values begin at `first` in each entry of `group`.
INLINE void round_group(const struct view *strip, int64_t row, int64_t column,
                        vfloat group[GROUP_VECTORS][UNIT], int first) {
    int64_t count = smaller(strip->arrays.columns - column, TRANSPOSED_GROUP);
    vint peaks[LANES] = {0};
    for (int v = 0; v * LANES < count; v++)
        UNROLLED_FOR (i, LANES) peaks[i] = max_int(peaks[i], magnitude_bits(group[v][first + i]));
    vfloat peak = as_float(reduce_each(REDUCE_MAX, peaks));
    vfloat scales = peak / LARGEST_DIGIT,
           factors = LARGEST_DIGIT / at_least(peak, splat(0x1p-120f));
    const vfloat offset = splat(ROUNDER + (float)code_offset(NIB_ELEMENT_INT8));
    for (int i = 0; i < smaller(LANES, strip->arrays.rows - row); i++) {
        ((float *)plane_row(&strip->arrays.scales, 0, row + i))[column / TRANSPOSED_GROUP] =
            scales[i];
        uint8_t *codes = plane_row(&strip->arrays.codes, 0, row + i) + column,
                last[TRANSPOSED_GROUP];
        uint8_t *to = count == TRANSPOSED_GROUP ? codes : last;
        for (int v = 0; v * LANES < count; v++)
            store_bytes(to + v * LANES,
                        as_int(fused(group[v][first + i], splat(factors[i]), offset)) & 0xFF);
        if (to == last) memcpy(codes, last, (size_t)count);
    }
}

static void transpose_strip(const struct output_block *job, const struct view *strip,
                            int64_t first_input) {
    const int64_t rows = strip->arrays.rows, columns = strip->arrays.columns;
    const nib_dtype dtype = is_bf16(strip->format.element) ? NIB_BF16 : NIB_F32;
    vfloat group[GROUP_VECTORS][UNIT];
    for (int64_t column = 0; column < columns; column += TRANSPOSED_GROUP) {
        int64_t count = smaller(columns - column, TRANSPOSED_GROUP);
        for (int64_t row = 0; row < rows; row += UNIT) {
            for (int v = 0; v * LANES < count; v++)
                read_inputs(job, first_input + row, job->first_row + column + v * LANES, group[v]);
            int height = (int)smaller(rows - row, UNIT);
            if (strip->format.element == NIB_ELEMENT_INT8) {
                for (int i = 0; i < height; i += LANES)
                    round_group(strip, row + i, column, group, i);
                continue;
            }
            for (int i = 0; i < height; i++)
                for (int v = 0; v * LANES < count; v++)
                    store_floats(plane_row(&strip->arrays.codes, 0, row + i) +
                                     (column + v * LANES) * dtype_bytes(dtype),
                                 dtype, count - v * LANES, group[v][i]);
        }
    }
}

#endif
