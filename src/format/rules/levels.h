// Fits a grid to a group by least squares, which the rules of GGUF's formats and of tables build
// on.
//
// A level is what a code stands for before any scale or offset. Each trial lays the levels over the
// group in its own way and takes the nearest for each value. The grid that best serves those levels
// then has a closed form, and so does its error.
#ifndef NIB_FORMAT_RULES_LEVELS_H
#define NIB_FORMAT_RULES_LEVELS_H

#include "format/rules/integer.h"

INLINE bool has_offset(const struct rule *rule) { return rule->zero == NIB_ZERO_OFFSET; }
INLINE bool has_iq4_levels(const struct rule *rule) { return rule->element == NIB_ELEMENT_IQ4; }

INLINE vfloat above_offset(const struct rule *rule, struct grid grid, vfloat value) {
    return has_offset(rule) ? value - grid.offset : value;
}

// The level nearest to value * stretch + shift. Only levels with an offset are shifted.
INLINE vfloat nearest_level(const struct rule *rule, vfloat value, vfloat stretch, vfloat shift) {
    if (rule->kind == RULE_ABSMAX)
        return nearest_in_table(element_of(rule->element).entry, value * stretch);
    if (has_iq4_levels(rule)) return nearest_iq4(value * stretch);
    vint rounded = as_int(has_offset(rule) ? fused(value, stretch, shift) + ROUNDER
                                           : fused(value, stretch, splat(ROUNDER)));
    rounded = max_int(rounded, as_int(splat(ROUNDER + rule->lowest)));
    return as_float(min_int(rounded, as_int(splat(ROUNDER + rule->highest)))) - ROUNDER;
}

// ---- Encoding --------------------------------------------------------------------------------

// Zero for a scale of zero, or of NaN.
INLINE vfloat reciprocal_of(vfloat scale) {
    return pick_float(magnitude(scale) > 0x1p-100f, 1 / scale, splat(0));
}

// The scale may have either sign.
INLINE struct encoder level_encoder(const struct rule *rule, struct grid grid) {
    bool is_centred = !has_offset(rule) && !has_iq4_levels(rule);
    grid.zero = splat(is_centred ? rule->highest + 1 : 0);
    vint usable = is_finite(grid.scale), zero = as_int(splat(ROUNDER));
    struct integer_range range = {false, splat(1),
                                  pick(usable, as_int(splat(ROUNDER + rule->lowest)), zero),
                                  pick(usable, as_int(splat(ROUNDER + rule->highest)), zero)};
    return (struct encoder){grid, usable, reciprocal_of(grid.scale), range, NIB_F32};
}

// An integer's code comes in three steps. Until the last, it has code_bias() added.
INLINE vint round_level(const struct rule *rule, const struct encoder *encoder, vfloat value) {
    return as_int(
        fused(above_offset(rule, encoder->grid, value), encoder->reciprocal, splat(ROUNDER)));
}

INLINE vint clamp_level(const struct encoder *encoder, vint rounded) {
    return min_int(max_int(rounded, encoder->range.lowest), encoder->range.highest);
}

INLINE vint code_bias(const struct encoder *encoder) {
    return as_int(ROUNDER - encoder->grid.zero);
}

INLINE vint encode_level(const struct rule *rule, const struct encoder *encoder, vfloat value) {
    if (has_iq4_levels(rule))
        return encode_iq4(pick_float(encoder->usable, value * encoder->reciprocal, splat(0)));
    return clamp_level(encoder, round_level(rule, encoder, value)) - code_bias(encoder);
}

// ---- Trials ----------------------------------------------------------------------------------

// The grid that just spans a group. Without an offset, the value farthest from zero takes the
// lowest level, which lies farthest too. It is NaN if the group holds anything past the reach.
INLINE struct grid spanning_grid(const struct rule *rule, struct span span) {
    vint holds = at_least(span.high, -span.low) <= rule->reach;
    vfloat scale = has_offset(rule)
                       ? (span.high - span.low) / rule->highest
                       : pick_float(span.high > -span.low, span.high, span.low) / rule->lowest;
    return (struct grid){pick_float(holds, scale, not_a_number()), splat(0),
                         has_offset(rule) ? pick_float(holds, span.low, not_a_number()) : splat(0)};
}

// A trial takes the level nearest to position * stretch + shift, where a value's position counts in
// steps of the spanning grid.
struct trial {
    float stretch, shift;
};

// The first trial is the spanning grid. The others clip an end of the group or stop short of it, by
// some steps. Few levels gain most by clipping. Many gain by luck, so their trials range widely.
INLINE struct trial trial_at(const struct rule *rule, int index) {
    const float plastic = 0.7548777f; // the most even stride in two axes
    if (!index) return (struct trial){1, 0};
    if (has_offset(rule)) {
        float step = 1 / rule->highest;
        float most = 0.8f - rule->highest / 80, range = 0.85f + rule->highest / 45;
        float below = most - range * place_of(index, plastic);
        float above = most - range * place_of(index, plastic * plastic);
        return (struct trial){1 + (below + above) * step, -below};
    }
    if (rule->kind == RULE_ABSMAX)
        return (struct trial){1.26f - 0.36f * place_of(index, GOLDEN), 0};
    if (has_iq4_levels(rule)) { // whose two sides differ, so the trials alternate between them
        float side = index % 2 ? rule->highest / rule->lowest : 1;
        return (struct trial){side * (1.17f - 0.37f * place_of((index + 1) / 2, GOLDEN)), 0};
    }
    float step = -1 / rule->lowest, range = rule->lowest < -42 ? 8 : 1 - rule->lowest / 6;
    return (struct trial){1 + (0.9f - range * place_of(index, GOLDEN)) * step, 0};
}

// Where an importance says that the extremes matter little, it pays to stray further.
INLINE struct trial strayed_trial(const struct rule *rule, struct trial trial) {
    float side = trial.stretch < 0 ? -1 : 1, factor = has_offset(rule) ? 2 : 3;
    return (struct trial){side + (trial.stretch - side) * factor, trial.shift * factor};
}

// What least squares needs of a trial: the sums of its levels, of their squares, and of their
// products with the positions.
struct sums {
    vfloat levels, squares, products;
};

// Returns the sum of the positions. The trials run side by side, since each sum waits on itself.
INLINE vfloat sum_trials(const struct rule *rule, const struct block *group, struct grid spanning,
                         int first, struct sums *sums) {
    vfloat per_step = reciprocal_of(spanning.scale), total = splat(0);
    struct trial trials[FITS_AT_ONCE];
    UNROLLED_FOR (i, FITS_AT_ONCE) {
        trials[i] = trial_at(rule, first + i);
        if (group->importance && first % WEIGHTED_TRIALS >= WEIGHTED_TRIALS / 2)
            trials[i] = strayed_trial(rule, trials[i]);
        sums[i] = (struct sums){total, total, total};
    }
    for (int64_t k = 0; k < group->count; k++) {
        vfloat position = above_offset(rule, spanning, group->values[k]) * per_step;
        total += weighted(group, k, position);
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            vfloat level =
                nearest_level(rule, position, splat(trials[i].stretch), splat(trials[i].shift));
            vfloat term = weighted(group, k, level);
            sums[i].levels += term;
            sums[i].squares = fused(term, level, sums[i].squares);
            sums[i].products = fused(term, position, sums[i].products);
        }
    }
    return total;
}

// A grid whose scale and offset may be any floats.
struct free_fit {
    vfloat scale, offset;
    vfloat mean_level; // the point about which a change of scale costs least
};

INLINE struct free_fit pick_fit(vint condition, struct free_fit yes, struct free_fit no) {
    return (struct free_fit){pick_float(condition, yes.scale, no.scale),
                             pick_float(condition, yes.offset, no.offset),
                             pick_float(condition, yes.mean_level, no.mean_level)};
}

INLINE int trial_count(const struct block *group) {
    return group->importance ? WEIGHTED_TRIALS : 2 * FITS_AT_ONCE;
}

INLINE float total_importance(const struct block *group) {
    if (!group->importance) return (float)group->count;
    float total = 0;
    for (int64_t k = 0; k < group->count; k++) total += group->importance[k];
    return total;
}

// The best fit from trial_count() trials, starting at `first`. Its offset is at most `top_offset`.
INLINE struct free_fit fit_freely(const struct rule *rule, const struct block *group,
                                  struct grid spanning, float top_offset, int first) {
    vfloat zero = splat(0), values = splat(total_importance(group));
    vfloat ceiling = (top_offset - spanning.offset) * reciprocal_of(spanning.scale);
    struct free_fit best = {splat(1), zero, zero}; // stays if every position is 0
    vfloat least_cost = as_float(splat_int(F32_INFINITY));
    for (int done = 0; done < trial_count(group); done += FITS_AT_ONCE) {
        struct sums sums[FITS_AT_ONCE];
        vfloat total = sum_trials(rule, group, spanning, first + done, sums);
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            struct sums sum = sums[i];
            struct free_fit fit = {zero, zero, zero};
            vfloat explained = sum.products, cost = zero; // the squared error, less a constant
            if (has_offset(rule)) {
                vfloat spread = values * sum.squares - squared(sum.levels);
                fit.offset = (sum.squares * total - sum.levels * sum.products) / spread;
                fit.offset = at_most(pick_float(spread > 0, fit.offset, zero), ceiling);
                fit.mean_level = sum.levels;
                explained -= fit.offset * sum.levels;
                cost = fit.offset * (values * fit.offset - 2 * total);
            }
            fit.scale = explained / sum.squares;
            cost -= fit.scale * explained;
            vint better = cost < least_cost;
            if (has_offset(rule)) better &= fit.scale > 0;
            least_cost = pick_float(better, cost, least_cost);
            best = pick_fit(better, fit, best);
        }
    }
    if (!has_offset(rule)) return (struct free_fit){best.scale * spanning.scale, zero, zero};
    vfloat offset = fused(best.offset, spanning.scale, spanning.offset);
    return (struct free_fit){best.scale * spanning.scale,
                             clamp(offset, splat(-rule->reach), splat(top_offset)),
                             best.mean_level / values};
}

// Sets the squared error that each of some grids leaves, up to FITS_AT_ONCE.
INLINE void measure_grids(const struct rule *rule, const struct block *group, int count,
                          const struct grid *grids, vfloat *errors) {
    vfloat reciprocals[FITS_AT_ONCE];
    UNROLLED_FOR (i, count) reciprocals[i] = reciprocal_of(grids[i].scale), errors[i] = splat(0);
    for (int64_t k = 0; k < group->count; k++) {
        vfloat value = group->values[k];
        UNROLLED_FOR (i, count) {
            vfloat rest = above_offset(rule, grids[i], value);
            vfloat miss =
                fused(nearest_level(rule, rest, reciprocals[i], splat(0)), -grids[i].scale, rest);
            errors[i] = fused(weighted(group, k, miss), miss, errors[i]);
        }
    }
}

#endif
