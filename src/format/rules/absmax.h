// The scale of a table of floats: a block's largest magnitude, as in bitsandbytes.
#ifndef NIB_FORMAT_RULES_ABSMAX_H
#define NIB_FORMAT_RULES_ABSMAX_H

#include "format/rules/levels.h"

// Rounds a scale, and keeps a finite one finite.
INLINE vfloat absmax_scale(nib_dtype dtype, vfloat wanted) {
    float top = dtype == NIB_F32 ? FLT_MAX : dtype == NIB_F16 ? F16_LARGEST : BF16_LARGEST;
    return round_to_dtype(dtype,
                          pick_float(is_finite(wanted), at_most(wanted, splat(top)), wanted));
}

INLINE vfloat search_absmax(const struct rule *rule, const struct block *block, vfloat plain) {
    struct grid spanning = {plain, splat(0), splat(0)};
    vfloat fitted = absmax_scale(rule->scale_dtype, fit_freely(rule, block, spanning, 0, 0).scale);
    vfloat reciprocals[2] = {1 / plain, 1 / fitted}, errors[2] = {splat(0), splat(0)};
    for (int64_t k = 0; k < block->count; k++) {
        UNROLLED_FOR (i, 2) {
            vfloat position = block->values[k] * reciprocals[i];
            vfloat miss = position - nearest_in_table(element_of(rule->element).entry, position);
            errors[i] = fused(weighted(block, k, miss), miss, errors[i]);
        }
    }
    struct search search = {0};
    improves(&search, true, plain, errors[0]);
    return pick_float(improves(&search, false, fitted, errors[1]), fitted, plain);
}

INLINE struct encoder choose_absmax_grid(const struct rule *given, struct block *block) {
    struct rule rule = *given;
    rule.kind = RULE_ABSMAX, rule.zero = NIB_ZERO_NONE; // as constants
    vfloat scale = absmax_scale(rule.scale_dtype, as_float(largest_magnitude_bits(block)));
    if (rule.rounding == NIB_ROUNDING_SEARCH) scale = search_absmax(&rule, block, scale);
    block->scale = encode_scale(rule.scale_dtype, scale);
    return (struct encoder){.grid = {.scale = scale},
                            .usable = is_usable(scale),
                            .reciprocal = 1 / at_least(scale, splat(1e-38f))};
}

#endif
