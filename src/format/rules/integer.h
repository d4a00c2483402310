// The grid of a group of integers: a float scale, and any zero point or offset.
#ifndef NIB_FORMAT_RULES_INTEGER_H
#define NIB_FORMAT_RULES_INTEGER_H

#include "format/rules/block.h"

struct span {
    vfloat low, high; // NaN if the group holds one
};

// Maps floats to integers in the same order, and back.
INLINE vint ordered(vint bits) { return bits ^ ((bits >> 31) & F32_MAGNITUDE); }

INLINE struct span span_of(const struct block *block, bool with_zero) {
    vint low = with_zero ? splat_int(0) : ordered(as_int(block->values[0])), high = low;
    FOR_EACH_PAIR (k, other, block) {
        vint one = ordered(as_int(block->values[k])), two = ordered(as_int(block->values[other]));
        low = min_int(low, min_int(one, two));
        high = max_int(high, max_int(one, two));
    }
    struct span span = {as_float(ordered(low)), as_float(ordered(high))};
    vint finite = is_finite(span.low) & is_finite(span.high);
    return (struct span){pick_float(finite, span.low, not_a_number()),
                         pick_float(finite, span.high, not_a_number())};
}

// The step that divides `width` into the rule's codes, even where that width overflows.
INLINE vfloat step_across(const struct rule *rule, struct span span, vfloat width) {
    vfloat in_parts = span.high / rule->top - span.low / rule->top;
    return pick_float(is_finite(width), width / rule->top, in_parts);
}

INLINE struct grid plain_grid(const struct rule *rule, struct span span) {
    struct grid grid = {splat(0), splat(0), splat(0)};
    if (rule->zero == NIB_ZERO_NONE) {
        grid.zero = splat((rule->top + 1) / 2);
        vfloat above = magnitude(span.high) / (grid.zero - 1);
        vfloat below = magnitude(span.low) / grid.zero;
        grid.scale = round_to_dtype(rule->scale_dtype, at_least(above, below));
    } else if (rule->zero == NIB_ZERO_POINT) {
        vfloat width = at_least(span.high - span.low, splat(1e-5f));
        width = round_to_dtype(rule->arithmetic, width);
        grid.scale = round_to_dtype(rule->scale_dtype, step_across(rule, span, width));
        vfloat steps = round_to_dtype(rule->arithmetic, magnitude(span.low) / grid.scale);
        vfloat zero = round_to_whole(at_most(steps, splat(rule->top)));
        grid.zero = pick_float(is_usable(grid.scale), zero, splat(0));
    } else {
        vfloat step = step_across(rule, span, span.high - span.low);
        grid.scale = round_to_dtype(rule->scale_dtype, step);
        vfloat top = splat(rule->scale_dtype == NIB_BF16 ? BF16_LARGEST : FLT_MAX);
        grid.offset = round_to_dtype(rule->scale_dtype, clamp(span.low, -top, top));
    }
    return grid;
}

// The plain grid with its scale multiplied by `factor`, about the middle of the span.
INLINE struct grid resized_grid(const struct rule *rule, struct span span, struct grid grid,
                                vfloat factor) {
    vfloat middle = span.low * 0.5f + span.high * 0.5f;
    grid.scale = round_to_dtype(rule->scale_dtype, grid.scale * factor);
    if (rule->zero == NIB_ZERO_POINT)
        grid.zero =
            round_to_whole(clamp(rule->top / 2 - middle / grid.scale, splat(0), splat(rule->top)));
    if (rule->zero == NIB_ZERO_OFFSET)
        grid.offset = round_to_dtype(rule->scale_dtype, middle - grid.scale * (rule->top / 2));
    return grid;
}

// How a grid fits a block. Its misses are in units of its scale.
struct fit {
    struct grid grid;
    vfloat reciprocal;
    vint lowest, highest; // its ends, once ROUNDER is added
    vfloat error, drift;  // the sums of each miss times itself, and times its value
};

INLINE struct fit begin_fit(const struct rule *rule, struct grid grid) {
    return (struct fit){grid,
                        1 / grid.scale,
                        as_int(ROUNDER - grid.zero),
                        as_int(ROUNDER - grid.zero + rule->top),
                        splat(0),
                        splat(0)};
}

INLINE vfloat miss_of(const struct fit *fit, bool has_offset, vfloat value) {
    if (has_offset) value -= fit->grid.offset;
    vint rounded = as_int(fused(value, fit->reciprocal, splat(ROUNDER)));
    vfloat steps = ROUNDER - as_float(min_int(max_int(rounded, fit->lowest), fit->highest));
    return fused(value, fit->reciprocal, steps);
}

enum { FITS_AT_ONCE = 5 };

// Side by side, since each sum waits on itself.
INLINE void sum_misses(bool has_offsets, const struct block *block, int count, struct fit *fits) {
    for (int64_t k = 0; k < block->count; k++) {
        vfloat value = block->values[k];
        UNROLLED_FOR (i, count) {
            vfloat miss = miss_of(&fits[i], has_offsets, value);
            fits[i].error = fused(weighted(block, k, miss), miss, fits[i].error);
            fits[i].drift = fused(miss, value, fits[i].drift);
        }
    }
}

// The least squared error comes from clipping, which harms a model in two ways that cost extra.
struct charges {
    // It shrinks the whole group. Rounding errors cancel in a product, but those along the weights
    // add up, for the very inputs that the weights respond to.
    vfloat drift;
    // And it falls on outliers, which matter most. A miss counts twice at 3.5 times the group's
    // root mean square, and ten times at 4.6.
    vfloat low, high;
};

INLINE struct charges charges_for(const struct block *block, struct span span, vfloat unit) {
    vfloat energy = splat(0);
    FOR_EACH_PAIR (k, other, block) {
        vfloat second = k < other ? block->values[other] : splat(0);
        energy += squared(block->values[k] * unit) + squared(second * unit);
    }
    vfloat per_energy = 1 / energy, per_outlier = per_energy * ((float)block->count / 12);
    return (struct charges){5 * per_energy,
                            squared(squared(squared(span.low * unit) * per_outlier)),
                            squared(squared(squared(span.high * unit) * per_outlier))};
}

// In the units of the fit's error.
INLINE vfloat cost_of(const struct fit *fit, struct charges charges, struct span span,
                      vfloat unit) {
    return fit->error + charges.drift * squared(fit->drift * unit) +
           charges.low * squared(miss_of(fit, true, span.low)) +
           charges.high * squared(miss_of(fit, true, span.high));
}

// A place from 0 to 1. Strides that are irrational spread any number of trials evenly.
INLINE float place_of(int index, float stride) {
    float distance = (float)index * stride;
    return distance - (float)(int)distance;
}

#define GOLDEN 0.618034f // the most even stride

// With an importance the error comes of a few values, so more trials find a grid that suits them.
enum { WEIGHTED_TRIALS = 8 * FITS_AT_ONCE };

// A finer grid clips the extremes to serve the rest. The longer the group, the more it pays to
// clip, so the candidates reach further; with more codes it pays less. An importance says which
// misses matter, in place of the charges, and adds candidates on both sides of those.
INLINE struct grid search_grid(const struct rule *rule, const struct block *block, struct span span,
                               struct grid plain) {
    int usual = FITS_AT_ONCE * (block->count <= 256 ? 1 : 2);
    int candidates = block->importance ? WEIGHTED_TRIALS : usual;
    float stride = (block->count <= 32 ? 0.4f : block->count <= 256 ? 0.6f : 0.75f) / rule->top;
    if (stride * (float)usual > 0.8f) stride = 0.8f / (float)usual; // with 2 or 3 bits
    vfloat unit = 1 / plain.scale, error_to_beat = splat(0), least_cost = splat(0);
    struct charges charges = charges_for(block, span, unit);
    struct grid best = plain;
    for (int first = 0; first < candidates; first += FITS_AT_ONCE) {
        struct fit fits[FITS_AT_ONCE];
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            vfloat factor = splat(1 - stride * (float)(first + i));
            if (block->importance && first >= usual) {
                float most = 1.04f + 1.5f / rule->top,
                      least = 1 / (1.04f + 3 * stride * (float)usual);
                factor = splat(most - (most - least) * place_of(first + i, GOLDEN));
            }
            fits[i] = begin_fit(rule, first + i ? resized_grid(rule, span, plain, factor) : plain);
        }
        if (rule->zero == NIB_ZERO_OFFSET)
            sum_misses(true, block, FITS_AT_ONCE, fits);
        else
            sum_misses(false, block, FITS_AT_ONCE, fits);
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            struct grid grid = fits[i].grid;
            vfloat to_plain = squared(grid.scale * unit), error = fits[i].error * to_plain;
            vfloat cost =
                block->importance ? error : cost_of(&fits[i], charges, span, unit) * to_plain;
            if (first + i == 0) error_to_beat = to_beat(plain.scale, error), least_cost = cost;
            vint better = (error < error_to_beat) & (cost < least_cost) & is_usable(grid.scale);
            least_cost = pick_float(better, cost, least_cost);
            best = (struct grid){pick_float(better, grid.scale, best.scale),
                                 pick_float(better, grid.zero, best.zero),
                                 pick_float(better, grid.offset, best.offset)};
        }
    }
    return best;
}

INLINE struct encoder integer_encoder(const struct rule *rule, struct grid grid, bool is_vast) {
    vint usable = is_usable(grid.scale) & is_finite(grid.offset);
    return (struct encoder){
        .grid = grid,
        .usable = usable,
        .range = integer_range_of(grid, rule->top, is_vast, usable),
        .arithmetic = rule->rounding == NIB_ROUNDING_SEARCH ? NIB_F32 : rule->arithmetic,
    };
}

INLINE struct encoder choose_integer_grid(const struct rule *rule, struct block *block) {
    struct span span = span_of(block, rule->zero == NIB_ZERO_POINT);
    struct grid grid = plain_grid(rule, span);
    if (rule->rounding == NIB_ROUNDING_SEARCH) grid = search_grid(rule, block, span, grid);
    block->scale = encode_scale(rule->scale_dtype, grid.scale);
    block->zero = rule->zero == NIB_ZERO_OFFSET ? encode_scale(rule->scale_dtype, grid.offset)
                                                : round_to_int(grid.zero);
    return integer_encoder(rule, grid, lane_mask(at_least(span.high, -span.low) > 0x1p126f));
}

#endif
