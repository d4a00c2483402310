// Reads the sample of a packed weight from which cpu/matmul/margins.h judges its columns.
#ifndef NIB_CPU_MATMUL_KERNELS_SAMPLE_H
#define NIB_CPU_MATMUL_KERNELS_SAMPLE_H

#include "cpu/matmul/kernels/column.h"
#include "cpu/matmul/margins.h"

// Raises the peaks of a unit's inputs to the magnitudes of a vector of outputs. An output that is
// NaN, not yet filled or padding counts as zero.
INLINE void raise_peaks(int element, const struct cpu_weight *weight, int64_t expert,
                        int64_t output, const struct segment *segment, int64_t unit,
                        vint peaks[UNIT]) {
    const struct header_type type = header_type_of(element, FORM_SHORTS, weight);
    const int bits = element_bits(element), per_word = 32 / bits;
    const int64_t v = output % PANEL / LANES;
    const uint8_t *panel = panel_of(weight, expert, output / PANEL);
    const uint8_t *words = panel + segment->codes + v * VECTOR +
                           (unit - segment->first_unit) * source_unit_bytes(element, FORM_SHORTS);
    struct header header;
    read_header(element, type, panel + segment->header, panel + segment->codes, &header);
    vint zero = type.sum_offset - (type.zero == NIB_ZERO_POINT ? header.centre[v] : splat_int(0));
    vfloat offset = type.zero == NIB_ZERO_OFFSET ? as_float(header.centre[v]) : splat(0);
    vint exists = lane_numbers() < (int32_t)smaller(weight->common.rows - output, LANES);
    vint multiplier = load(weight->multipliers + expert * weight->panels * PANEL + output) & exists;
    vfloat scale = header.scale[v] * as_float(multiplier);
    offset *= as_float(multiplier);
    UNROLLED_FOR (i, UNIT) {
        vint code = read_code(element, words + i / per_word * PANEL_VECTORS * VECTOR,
                              code_shift(bits, i % per_word));
        vint size = magnitude_bits(fused(to_float(code - zero), scale, offset));
        peaks[i] = max_int(peaks[i], size & (size < F32_INFINITY));
    }
}

INLINE void sample_as(int element, const struct cpu_weight *weight, int64_t expert, int half,
                      float *peaks) {
    enum { HALF_RUNS = SAMPLED_RUNS / 2 };
    const struct layout *layout = layout_of(weight, expert, NIB_ACCURATE);
    for (int64_t unit = 0; unit < layout->units; unit++) {
        const struct segment *segment = &layout->segments[layout->segment_of_unit[unit]];
        vint found[UNIT] = {0};
        for (int run = half * HALF_RUNS; run < (half + 1) * HALF_RUNS; run++) {
            int64_t first = first_sampled(weight, run),
                    end = smaller(first + UNIT, weight->common.rows);
            for (int64_t output = first; output < end; output += LANES)
                raise_peaks(element, weight, expert, output, segment, unit, found);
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
    for (int half = 0; half < 2; half++, peaks += 2 * peak_count(weight)) {
        UNROLLED_FOR (element, ELEMENTS) {
            if (has_integer_values(element) &&
                weight->common.format.element == (nib_element)element)
                sample_as(element, weight, expert, half, peaks);
        }
    }
}

#endif
