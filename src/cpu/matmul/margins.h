// Finds the rows of activations that 16-bit integers would spoil, however many outliers they hold.
//
// An input adds its square, times the energy of its column of weights, to the product. By
// coarsening its segment's scale, it adds at most its square, times a small share of the energy of
// that whole segment, to the error. A column's margin is the first factor less the second, over the
// error allowed. So a row keeps its bound unless its squares, times the margins, sum to less than
// zero, which takes large inputs that face weak columns. Such a row is multiplied in f32.
//
// The activations alone could not tell: real rows have as many levels as those that fail.
#ifndef NIB_CPU_MATMUL_MARGINS_H
#define NIB_CPU_MATMUL_MARGINS_H

#include "cpu/tiers/tier.h"

// The columns' energies come from a sample of the outputs, in runs of UNIT. It has four classes:
// the even and the odd outputs of each half.
enum { SAMPLED_RUNS = 4, SAMPLED_CLASSES = 4 };

static inline int64_t first_sampled(const struct cpu_weight *weight, int run) {
    int64_t runs = larger(weight->common.rows / UNIT, SAMPLED_RUNS);
    return (2 * run + 1) * runs / (2 * (int64_t)SAMPLED_RUNS) * UNIT;
}

// Of one class.
static inline int64_t peak_count(const struct cpu_weight *weight) {
    return weight->most_units * UNIT;
}

// Of one expert, in whole windows. A weight that meets no integer activations has none.
static inline int64_t margin_count(const struct cpu_weight *weight) {
    if (!has_integer_values(weight->common.format.element)) return 0;
    return round_up(weight->common.columns, OUTLIER_WINDOW);
}

// NULL if none is negative, so that no row needs checking.
static inline const float *weak_margins(const struct cpu_weight *weight, int64_t expert) {
    return weight->has_weak_columns[expert] ? weight->margins + expert * margin_count(weight)
                                            : NULL;
}

// Whether packing these outputs changes the margins.
bool nib_cpu_moves_margins(const struct cpu_weight *weight, nib_range outputs);

int64_t nib_cpu_margin_scratch(const struct cpu_weight *weight);
void nib_cpu_find_margins(struct cpu_weight *weight, int64_t expert, void *scratch);

#endif
