// Scale rules for groups of integers. Each lane holds a group of its own.
#ifndef NIB_FORMAT_INTEGER_BLOCKS_H
#define NIB_FORMAT_INTEGER_BLOCKS_H

#include "format/block.h"

struct integer_rule {
    nib_zero_kind zero;
    float top; // the largest code
    nib_dtype scale_dtype;
    nib_dtype arithmetic; // what each step is rounded to, as PyTorch would
    bool search;
};

// Code q stands for (q - zero) * scale + offset.
struct grid {
    vfloat scale, zero, offset;
};

struct span {
    vfloat low, high; // NaN if the group holds one
};

INLINE vfloat clamp(vfloat value, vfloat low, vfloat high) {
    return at_most(at_least(value, low), high);
}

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
INLINE vfloat step_across(const struct integer_rule *rule, struct span span, vfloat width) {
    vfloat in_parts = span.high / rule->top - span.low / rule->top;
    return pick_float(is_finite(width), width / rule->top, in_parts);
}

INLINE struct grid plain_grid(const struct integer_rule *rule, struct span span) {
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
INLINE struct grid resized_grid(const struct integer_rule *rule, struct span span, struct grid grid,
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

INLINE struct fit begin_fit(const struct integer_rule *rule, struct grid grid) {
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
INLINE void sum_misses(bool has_offsets, const struct block *block, struct fit fits[FITS_AT_ONCE]) {
    for (int64_t k = 0; k < block->count; k++) {
        vfloat value = block->values[k];
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            vfloat miss = miss_of(&fits[i], has_offsets, value);
            fits[i].error = fused(miss, miss, fits[i].error);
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

INLINE vfloat squared(vfloat value) { return value * value; }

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

// A finer grid clips the extremes to serve the rest. The longer the group, the more it pays to
// clip, so the candidates reach further; with more codes it pays less.
INLINE struct grid search_grid(const struct integer_rule *rule, const struct block *block,
                               struct span span, struct grid plain) {
    int candidates = FITS_AT_ONCE * (block->count <= 256 ? 1 : 2);
    float stride = (block->count <= 32 ? 0.4f : block->count <= 256 ? 0.6f : 0.75f) / rule->top;
    vfloat unit = 1 / plain.scale, error_to_beat = splat(0), least_cost = splat(0);
    struct charges charges = charges_for(block, span, unit);
    struct grid best = plain;
    for (int first = 0; first < candidates; first += FITS_AT_ONCE) {
        struct fit fits[FITS_AT_ONCE];
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            vfloat factor = splat(1 - stride * (float)(first + i));
            fits[i] = begin_fit(rule, first + i ? resized_grid(rule, span, plain, factor) : plain);
        }
        if (rule->zero == NIB_ZERO_OFFSET)
            sum_misses(true, block, fits);
        else
            sum_misses(false, block, fits);
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            struct grid grid = fits[i].grid;
            vfloat to_plain = squared(grid.scale * unit), error = fits[i].error * to_plain;
            vfloat cost = cost_of(&fits[i], charges, span, unit) * to_plain;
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

// As round_to_dtype, for a quotient that is far from the ends of the dtype's range, or that rounds
// to zero anyway. This is Veltkamp's splitting, whose ties go to even.
INLINE vfloat round_quotient(nib_dtype dtype, vfloat quotient) {
    if (dtype == NIB_F32) return quotient;
    quotient =
        at_most(quotient, splat(1024)); // past every code, and keeps infinity from making NaN
    vfloat spread = quotient * (dtype == NIB_F16 ? 0x1p13f + 1 : 0x1p16f + 1);
    return spread - (spread - quotient);
}

// How many steps of the grid from `start` stay finite, up to `steps`.
INLINE vfloat finite_steps(struct grid grid, vfloat start, vfloat steps) {
    vfloat room = round_to_whole(at_most(FLT_MAX / grid.scale - start / grid.scale, steps));
    room = pick_float(is_finite(fused(room, grid.scale, start)), room, room - 1);
    return pick_float(is_finite(fused(steps, grid.scale, start)), steps, room);
}

// A grid that cannot be used gives the code of zero. Near the end of f32's range, which `is_vast`
// allows for, differences are taken in halves, and codes that would be infinite are left out.
INLINE void encode_on_grid(const struct integer_rule *rule, nib_dtype arithmetic, bool is_vast,
                           struct block *block, struct grid grid) {
    vint usable = is_usable(grid.scale) & is_finite(grid.offset);
    vint base = as_int(ROUNDER - grid.zero), zero = as_int(splat(ROUNDER));
    vfloat below = grid.zero, above = rule->top - grid.zero, part = splat(1);
    if (is_vast) {
        below = finite_steps(grid, splat(0), below);
        above = finite_steps(grid, grid.offset, above);
        part = pick_float(grid.scale > 0x1p100f, splat(0.5f), part);
    }
    vint lowest = pick(usable, as_int(ROUNDER - below), zero);
    vint highest = pick(usable, as_int(ROUNDER + above), zero);
    FOR_EACH_VALUE (k, block) {
        vfloat distance = block->values[k] * part - grid.offset * part;
        vfloat steps = round_quotient(arithmetic, distance / (grid.scale * part));
        // Past the range of ROUNDER, the bits still order as the values do.
        block->codes[k] = min_int(max_int(as_int(steps + ROUNDER), lowest), highest) - base;
    }
}

INLINE void quantize_integers(const struct integer_rule *rule, struct block *block) {
    struct span span = span_of(block, rule->zero == NIB_ZERO_POINT);
    struct grid grid = plain_grid(rule, span);
    if (rule->search) grid = search_grid(rule, block, span, grid);
    nib_dtype arithmetic = rule->search ? NIB_F32 : rule->arithmetic;
    if (lane_mask(at_least(span.high, -span.low) > 0x1p126f))
        encode_on_grid(rule, arithmetic, true, block, grid);
    else if (arithmetic == NIB_F32)
        encode_on_grid(rule, NIB_F32, false, block, grid);
    else if (arithmetic == NIB_F16)
        encode_on_grid(rule, NIB_F16, false, block, grid);
    else
        encode_on_grid(rule, NIB_BF16, false, block, grid);
    block->scale = encode_scale(rule->scale_dtype, grid.scale);
    block->zero = rule->zero == NIB_ZERO_OFFSET ? encode_scale(rule->scale_dtype, grid.offset)
                                                : round_to_int(grid.zero);
}

#endif
