// The grid of GGUF's blocks of 32: an f16 scale of either sign, and any f16 offset.
#ifndef NIB_FORMAT_RULES_FITTED_H
#define NIB_FORMAT_RULES_FITTED_H

#include "format/rules/levels.h"

INLINE vfloat nearest_f16(vfloat value) {
    vfloat size = nearest_magnitude(HALF, at_most(magnitude(value), splat(F16_LARGEST)));
    return pick_float(is_nan(value), not_a_number(), pick_float(value < 0, -size, size));
}

// The offset makes up for the rounding of the scale.
INLINE struct grid in_f16(const struct rule *rule, struct free_fit fit) {
    vfloat scale = nearest_f16(fit.scale), zero = splat(0);
    if (!has_offset(rule)) return (struct grid){scale, zero, zero};
    return (struct grid){scale, zero,
                         nearest_f16(fused(fit.scale - scale, fit.mean_level, fit.offset))};
}

// Integers keep the levels of the spanning grid, and without an offset refit its scale to them.
INLINE struct grid plain_fitted_grid(const struct rule *rule, const struct block *block,
                                     struct grid spanning) {
    if (has_offset(rule))
        return (struct grid){nearest_f16(spanning.scale), splat(0), nearest_f16(spanning.offset)};
    return in_f16(rule, fit_freely(rule, block, spanning, 0, 0, has_iq4_levels(rule) ? TRIALS : 1));
}

INLINE struct grid search_fitted_grid(const struct rule *rule, const struct block *block,
                                      struct grid spanning, struct grid plain) {
    int first = has_iq4_levels(rule) ? TRIALS : 0; // past those that the plain rule has tried
    struct free_fit fit = fit_freely(rule, block, spanning, rule->reach, first, TRIALS);
    struct grid grids[2] = {plain, in_f16(rule, fit)};
    vfloat errors[2];
    measure_grids(rule, block, 2, grids, errors);
    vint better = errors[1] < to_beat(splat(1), errors[0]);
    return (struct grid){pick_float(better, grids[1].scale, plain.scale), plain.zero,
                         pick_float(better, grids[1].offset, plain.offset)};
}

INLINE struct encoder choose_fitted_grid(const struct rule *rule, struct block *block) {
    struct grid spanning = spanning_grid(rule, span_of(block, false));
    struct grid grid = plain_fitted_grid(rule, block, spanning);
    if (rule->rounding == NIB_ROUNDING_SEARCH)
        grid = search_fitted_grid(rule, block, spanning, grid);
    block->scale = encode_f16(grid.scale);
    block->zero = has_offset(rule) ? encode_f16(grid.offset) : splat_int(0);
    return level_encoder(rule, grid);
}

#endif
