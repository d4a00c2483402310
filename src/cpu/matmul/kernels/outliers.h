// Finds the activations that must be multiplied in f32: a few outliers, or else their whole row.
#ifndef NIB_CPU_MATMUL_KERNELS_OUTLIERS_H
#define NIB_CPU_MATMUL_KERNELS_OUTLIERS_H

#include "cpu/matmul/kernels/column.h"

_Static_assert(OUTLIERS_PER_WINDOW == 4, "the sorting network is for the largest five");

INLINE void put_in_order(vint *greater, vint *lesser) {
    vint least = min_int(*greater, *lesser);
    *greater = max_int(*greater, *lesser);
    *lesser = least;
}

// Sorts four that fall and then rise, or a rotation of such, from the largest.
INLINE void sort_bitonic(vint four[4]) {
    UNROLLED_FOR (i, 2) put_in_order(&four[i], &four[i + 2]);
    UNROLLED_FOR (i, 2) put_in_order(&four[2 * i], &four[2 * i + 1]);
}

// Merges four more into the largest five, which stay sorted.
INLINE void keep_largest(vint top[5], vint four[4]) {
    UNROLLED_FOR (i, 2) put_in_order(&four[2 * i], &four[2 * i + 1]);
    UNROLLED_FOR (i, 2) put_in_order(&four[i], &four[i + 2]);
    put_in_order(&four[1], &four[2]);
    UNROLLED_FOR (i, 4) top[4 - i] = max_int(top[4 - i], four[i]);
    put_in_order(&top[0], &top[4]);
    sort_bitonic(top + 1);
}

// For each of LANES windows, the magnitude above which an element is an outlier: 16 times the
// fifth largest. `any` marks the windows that have one. Those from `count` on are taken as zeros.
INLINE vfloat outlier_thresholds(const float *values, int64_t count, vint *any) {
    vint top[OUTLIERS_PER_WINDOW + 1] = {0};
    for (int part = 0; part < OUTLIER_WINDOW; part += LANES) {
        vint columns[LANES];
        UNROLLED_FOR (i, LANES)
            columns[i] = i < count ? load(values + i * OUTLIER_WINDOW + part) : splat_int(0);
        transpose(columns);
        UNROLLED_FOR (i, LANES) columns[i] &= F32_MAGNITUDE;
        UNROLLED_FOR (i, LANES / 4) keep_largest(top, columns + 4 * i);
    }
    vfloat thresholds = as_float(top[OUTLIERS_PER_WINDOW]) * 16;
    *any = as_float(top[0]) > thresholds;
    return thresholds;
}

// It works in the caller's order of inputs, since act-order gathers the large channels together.
static void take_out_outliers(const struct row_job *job, float *values) {
    struct row_state *state = job->state;
    for (int64_t first = 0; first < job->weight->common.columns; first += OUTLIER_WINDOW * LANES) {
        vint any;
        int64_t count = divide_up(job->weight->common.columns - first, OUTLIER_WINDOW);
        vfloat thresholds = count >= LANES ? outlier_thresholds(values + first, LANES, &any)
                            : count > 4
                                ? outlier_thresholds(values + first, count, &any)
                                : outlier_thresholds(values + first, smaller(count, 4), &any);
        for (unsigned windows = lane_mask(any); windows; windows &= windows - 1) {
            int window = __builtin_ctz(windows);
            int64_t start = first + window * OUTLIER_WINDOW;
            unsigned found = 0;
            UNROLLED_FOR (i, OUTLIER_WINDOW / LANES) {
                vfloat size = magnitude(*(vfloat *)(values + start + i * LANES));
                found |= lane_mask(size > thresholds[window]) << (i * LANES);
            }
            for (; found; found &= found - 1) {
                int64_t input = start + __builtin_ctz(found);
                state->outliers[state->outlier_count++] = (struct outlier){
                    input_place_of(job->weight, job->layout, input), values[input]};
                values[input] = 0;
            }
        }
    }
}

// Whether integers would cost this row its bound; cpu/matmul/margins.h explains. The sum runs in
// the same order at any number of lanes. `largest` is no less than any magnitude in the row.
static bool lacks_margin(const float *margins, const float *values, int64_t count, float largest) {
    float lift = 0x1p40f / (largest > 0x1p-80f ? largest : 0x1p-80f); // so that squares fit
    vfloat sums[OUTLIER_WINDOW / LANES] = {0};
    for (int64_t first = 0; first < count; first += OUTLIER_WINDOW) {
        UNROLLED_FOR (i, OUTLIER_WINDOW / LANES) {
            vfloat value = as_float(load(values + first + i * LANES)) * lift;
            sums[i] = fused(value * value, as_float(load(margins + first + i * LANES)), sums[i]);
        }
    }
    float parts[OUTLIER_WINDOW];
    memcpy(parts, sums, sizeof parts);
    UNROLLED_FOR (round, __builtin_ctz(OUTLIER_WINDOW)) {
        int half = OUTLIER_WINDOW / 2 >> round;
        UNROLLED_FOR (i, half) parts[i] += parts[i + half];
    }
    return parts[0] < 0;
}

#endif
