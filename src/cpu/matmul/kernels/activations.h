// The elementwise steps of a mixture of experts.
#ifndef NIB_CPU_MATMUL_KERNELS_ACTIVATIONS_H
#define NIB_CPU_MATMUL_KERNELS_ACTIVATIONS_H

#include "cpu/tiers/lanes.h"
#include "runtime/activations.h"

#include <math.h>

// Reads and writes whole vectors: `gate_up` and `result` need room past their ends.
static void activate(const struct gating *gating, const float *gate_up, float factor, float *result,
                     int64_t count) {
    const float *ups = gating->activation == NIB_RELU2 ? gate_up : gate_up + count;
    for (int64_t k = 0; k < count; k += LANES) {
        vfloat gate = as_float(load(gate_up + k)), up = as_float(load(ups + k));
        if (gating->interleaved) {
            float pairs[LANES][2];
            memcpy(pairs, gate_up + 2 * k, sizeof pairs);
            UNROLLED_FOR (i, LANES) {
                gate[i] = pairs[i][0];
                up[i] = pairs[i][1];
            }
        }
        store(result + k, as_int(gated(gating, gate * factor, up * factor)));
    }
}

// Both arrays are padded to whole vectors.
static void add_scaled(float *sums, const float *values, float factor, int64_t count) {
    for (int64_t k = 0; k < count; k += LANES)
        store(sums + k,
              as_int(fused(as_float(load(values + k)), splat(factor), as_float(load(sums + k)))));
}

// Both arrays are padded to whole vectors.
static void score(nib_scoring scoring, const float *logits, float *scores, int64_t count) {
    float largest = -INFINITY;
    for (int64_t e = 0; e < count; e++) largest = logits[e] > largest ? logits[e] : largest;
    for (int64_t e = 0; e < count; e += LANES) {
        vfloat logit = as_float(load(logits + e));
        store(scores + e, as_int(score_of(scoring, logit, largest)));
    }
}

#endif
