#include "cpu/matmul/margins.h"

#include <math.h>

// Half of what is promised, since the sample and the estimate are rough.
static const double ALLOWED_ERROR = 5e-4;

bool nib_cpu_moves_margins(const struct cpu_weight *weight, nib_range outputs) {
    bool sampled = false;
    for (int run = 0; run < SAMPLED_RUNS; run++) {
        int64_t first = first_sampled(weight, run);
        sampled |= first < outputs.end && first + UNIT > outputs.begin;
    }
    return sampled && margin_count(weight);
}

// Negative for padding.
static int64_t column_at(const struct cpu_weight *weight, const struct layout *layout,
                         int64_t position) {
    int64_t column = layout->input_at ? layout->input_at[position] : position - layout->lead;
    return column < weight->common.columns ? column : -1;
}

// Of some classes of outputs together, by position.
static void sum_energies(const struct cpu_weight *weight, const float *peaks, int classes,
                         int64_t count, double *energies) {
    for (int64_t at = 0; at < count; at++) energies[at] = 0;
    for (int i = 0; i < classes; i++, peaks += peak_count(weight))
        for (int64_t at = 0; at < count; at++) energies[at] += (double)peaks[at] * peaks[at];
}

// Lowers each margin to that of some outputs, as a share of their total energy.
static void lower_margins(const struct cpu_weight *weight, const struct layout *layout,
                          double *energies, float *margins) {
    double total = 0, strongest = 0;
    for (int64_t at = 0; at < layout->units * UNIT; at++) {
        if (column_at(weight, layout, at) < 0) energies[at] = 0;
        total += energies[at];
        if (energies[at] > strongest) strongest = energies[at];
    }
    if (total == 0) return;
    // Under a float offset even a zero weight adds error, as two large terms that nearly cancel.
    double cancelling = weight->common.format.zero == NIB_ZERO_OFFSET ? strongest / 16 : 0;
    double step = 1 / (LARGEST_SHORT * ALLOWED_ERROR), share = step * step / 12, worth = 1 / total;

    for (int64_t s = 0; s < layout->segment_count; s++) {
        int64_t first = (int64_t)layout->segments[s].first_unit * UNIT;
        int64_t end = first + units_in(&layout->segments[s]) * UNIT;
        double shared = cancelling;
        for (int64_t at = first; at < end; at++) shared += energies[at];
        for (int64_t at = first; at < end; at++) {
            int64_t column = column_at(weight, layout, at);
            float margin = (float)((energies[at] - share * shared) * worth);
            if (column >= 0) margins[column] = margin < margins[column] ? margin : margins[column];
        }
    }
}

int64_t nib_cpu_margin_scratch(const struct cpu_weight *weight) {
    if (!margin_count(weight)) return 0;
    return peak_count(weight) * (int64_t)(sizeof(double) + SAMPLED_CLASSES * sizeof(float));
}

void nib_cpu_find_margins(struct cpu_weight *weight, int64_t expert, void *scratch) {
    const struct layout *layout = layout_of(weight, expert, NIB_ACCURATE);
    int64_t count = margin_count(weight);
    double *energies = scratch;
    float *peaks = (float *)(energies + peak_count(weight));
    float *margins = weight->margins + expert * count;
    weight->tier->sample_peaks(weight, expert, peaks);
    for (int64_t column = 0; column < weight->common.columns; column++) margins[column] = INFINITY;
    for (int64_t column = weight->common.columns; column < count; column++) margins[column] = 0;

    // Experts may be gate and up, stacked or interleaved. Those multiply, so each must keep the
    // bound.
    bool apart = weight->common.experts > 1 && weight->common.rows >= (int64_t)SAMPLED_RUNS * UNIT;
    int classes = apart ? 1 : SAMPLED_CLASSES;
    for (int first = 0; first < SAMPLED_CLASSES; first += classes) {
        sum_energies(weight, peaks + first * peak_count(weight), classes, layout->units * UNIT,
                     energies);
        lower_margins(weight, layout, energies, margins);
    }
    int weak = 0;
    for (int64_t column = 0; column < count; column++) weak |= margins[column] < 0;
    weight->has_weak_columns[expert] = weak;
}
