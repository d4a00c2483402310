// Reads the sample of a packed weight from which cpu/matmul/margins.h judges its columns.
#ifndef NIB_CPU_MATMUL_KERNELS_SAMPLE_H
#define NIB_CPU_MATMUL_KERNELS_SAMPLE_H

#include "cpu/matmul/kernels/column.h"
#include "cpu/matmul/margins.h"

// Raises the peaks of a unit's inputs to the magnitudes of a vector of outputs. An output that is
// NaN, not yet filled or padding counts as zero.
INLINE void raise_peaks(const struct cpu_weight *weight, int64_t expert, int64_t output,
                        struct input_place place, vint peaks[UNIT]) {
    const int v = (int)(output % PANEL / LANES);
    const uint8_t *panel = panel_of(weight, expert, output / PANEL);
    vint steps[UNIT / 4] = {0};
    UNROLLED_FOR (element, ELEMENTS) {
        if (!has_integer_values(element) || weight->common.format.element != (nib_element)element)
            continue;
        UNROLLED_FOR (step, UNIT / 4)
            steps[step] = decode_step(element, panel + place.unit, v, step);
    }
    struct grid grid = read_grid(weight, panel, place, v);
    vint exists = lane_numbers() < (int32_t)smaller(weight->common.rows - output, LANES);
    vint multiplier = load(weight->multipliers + expert * weight->panels * PANEL + output) & exists;
    vfloat scale = grid.scale * as_float(multiplier), offset = grid.offset * as_float(multiplier);
    UNROLLED_FOR (i, UNIT) {
        vfloat code = to_float(shift_right(steps[i / 4], i % 4 * 8) & 0xFF);
        vint size = magnitude_bits(fused(code - grid.zero, scale, offset));
        peaks[i] = max_int(peaks[i], size & (size < F32_INFINITY));
    }
}

INLINE void sample_half(const struct cpu_weight *weight, int64_t expert, int half, float *peaks) {
    enum { HALF_RUNS = SAMPLED_RUNS / 2 };
    const struct layout *layout = layout_of(weight, expert, NIB_ACCURATE);
    for (int64_t unit = 0; unit < layout->units; unit++) {
        struct input_place place = unit_place(weight, layout, unit);
        vint found[UNIT] = {0};
        for (int run = half * HALF_RUNS; run < (half + 1) * HALF_RUNS; run++) {
            int64_t first = first_sampled(weight, run),
                    end = smaller(first + UNIT, weight->common.rows);
            for (int64_t output = first; output < end; output += LANES)
                raise_peaks(weight, expert, output, place, found);
        }
        UNROLLED_FOR (part, UNIT / LANES) {
            vint *block = found + part * LANES;
            transpose(block);
            UNROLLED_FOR (i, LANES) block[i % 2] = max_int(block[i % 2], block[i]);
            UNROLLED_FOR (odd, 2)
                store(peaks + odd * peak_count(weight) + unit * UNIT + part * LANES, block[odd]);
        }
    }
}

static void sample_peaks(const struct cpu_weight *weight, int64_t expert, float *peaks) {
    for (int half = 0; half < 2; half++, peaks += 2 * peak_count(weight))
        sample_half(weight, expert, half, peaks);
}

#endif
