// The grid of GGUF's blocks of 32: an f16 scale of either sign, and any f16 offset.
#ifndef NIB_FORMAT_RULES_FITTED_H
#define NIB_FORMAT_RULES_FITTED_H

#include "format/rules/levels.h"

INLINE vfloat nearest_f16(vfloat value) {
    vfloat size = nearest_magnitude(HALF, at_most(magnitude(value), splat(F16_LARGEST)));
    return pick_float(is_nan(value), not_a_number(), pick_float(value < 0, -size, size));
}

// As span_of() for blocks within any reach, at half the cost. The minimum and the maximum may drop
// a NaN, each processor in its own way, but a sum of products keeps it.
INLINE struct span fitted_span(const struct block *block) {
    vfloat low = block->values[0], high = low, mixed = splat(1);
    UNROLL_BY_4 for (int64_t k = 0; k < block->count; k += 4) {
        vfloat four[4];
        UNROLLED_FOR (i, 4) four[i] = block->values[k + i < block->count ? k + i : k];
        low = min_float(low, min_float(min_float(four[0], four[1]), min_float(four[2], four[3])));
        high = max_float(high, max_float(max_float(four[0], four[1]), max_float(four[2], four[3])));
        mixed = fused(fused(four[0], four[1], four[2]), four[3], mixed);
    }
    return (struct span){fused(mixed, splat(0), low), fused(mixed, splat(0), high)};
}

// The scale that best serves the integers nearest to the spanning grid, none of which is below the
// lowest level. Each half of the block has its own sums, since a sum waits on itself.
INLINE vfloat refit_scale(const struct rule *rule, const struct block *block, vfloat scale) {
    vfloat zero = splat(0), reciprocal = reciprocal_of(scale);
    vfloat squares[2] = {zero, zero}, products[2] = {zero, zero};
    FOR_EACH_PAIR (k, other, block) {
        vfloat values[2] = {block->values[k], k < other ? block->values[other] : zero};
        UNROLLED_FOR (i, 2) {
            vfloat level = min_float(fused(values[i], reciprocal, splat(ROUNDER)),
                                     splat(ROUNDER + rule->highest)) -
                           ROUNDER;
            squares[i] = fused(level, level, squares[i]);
            products[i] = fused(level, values[i], products[i]);
        }
    }
    return pick_float(magnitude(reciprocal) > 0,
                      (products[0] + products[1]) / (squares[0] + squares[1]), scale);
}

// Integers start from the levels that llama.cpp gives them, and no later step adds to the error.
INLINE struct grid plain_fitted_grid(const struct rule *rule, const struct block *block,
                                     struct grid spanning) {
    if (has_iq4_levels(rule))
        spanning.scale = fit_freely(rule, block, spanning, 0, 0).scale;
    else if (!has_offset(rule))
        spanning.scale = refit_scale(rule, block, spanning.scale);
    return spanning;
}

INLINE struct grid in_f16(const struct rule *rule, struct grid grid) {
    grid.scale = nearest_f16(grid.scale);
    if (has_offset(rule)) grid.offset = nearest_f16(grid.offset);
    return grid;
}

INLINE struct grid search_fitted_grid(const struct rule *rule, const struct block *block,
                                      struct grid spanning, struct grid plain) {
    int first = has_iq4_levels(rule) ? trial_count(block) : 0; // past the plain rule's trials
    struct free_fit fit = fit_freely(rule, block, spanning, rule->reach, first);
    // The offset makes up for the rounding of the scale.
    fit.offset = fused(fit.scale - nearest_f16(fit.scale), fit.mean_level, fit.offset);
    struct grid grids[2] = {plain, in_f16(rule, (struct grid){fit.scale, plain.zero, fit.offset})};
    vfloat errors[2];
    measure_grids(rule, block, 2, grids, errors);
    vint better = errors[1] < to_beat(splat(1), errors[0]);
    return (struct grid){pick_float(better, grids[1].scale, plain.scale), plain.zero,
                         pick_float(better, grids[1].offset, plain.offset)};
}

// It also sets the block's stored scale and zero.
INLINE struct encoder fitted_encoder(const struct rule *rule, struct block *block,
                                     struct grid grid) {
    block->scale = encode_f16(grid.scale);
    block->zero = has_offset(rule) ? encode_f16(grid.offset) : splat_int(0);
    return level_encoder(rule, grid);
}

// The CPU takes these same stages, but each for several blocks in turn.
INLINE struct encoder choose_fitted_grid(const struct rule *rule, struct block *block) {
    struct grid spanning = spanning_grid(rule, fitted_span(block));
    struct grid grid = in_f16(rule, plain_fitted_grid(rule, block, spanning));
    if (rule->rounding == NIB_ROUNDING_SEARCH)
        grid = search_fitted_grid(rule, block, spanning, grid);
    return fitted_encoder(rule, block, grid);
}

#endif
