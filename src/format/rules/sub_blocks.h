// Grids in two levels, as in GGUF's K formats. A block has an f16 scale and offset, and each of its
// sub-blocks multiplies them by small integers of its own.
//
// Each sub-block is first fitted as if its grid were free. The largest fits then set the block's
// floats, and each sub-block takes the best integers near its fit.
#ifndef NIB_FORMAT_RULES_SUB_BLOCKS_H
#define NIB_FORMAT_RULES_SUB_BLOCKS_H

#include "format/rules/integer.h"

enum { MOST_SUB_BLOCKS = 8 };

struct sub_block_shape {
    int width;
    float top_scale, top_minimum; // the largest integers
};

INLINE struct sub_block_shape sub_block_shape_of(const nib_format *format) {
    return (struct sub_block_shape){(int)group_columns(format),
                                    (float)largest_entry(format, NIB_PLANE_SUB_SCALES),
                                    (float)largest_entry(format, NIB_PLANE_MINIMUMS)};
}

// For reading only. It is empty past the end of a short block.
INLINE struct block sub_block_of(const struct block *block, int width, int index) {
    int64_t left = block->count - (int64_t)index * width;
    return (struct block){.values = block->values + (int64_t)index * width,
                          .count = left < width ? left : width};
}

// ---- Free fits -------------------------------------------------------------------------------

// The offset is never positive, since all of a block's share one sign.
struct free_fit {
    vfloat scale, offset;
    vfloat mean_code; // the point about which a change of scale costs least
};

// A GPU thread cannot index its registers, so the fits pass through these as a queue.
struct free_fits {
    struct free_fit at[MOST_SUB_BLOCKS];
};

INLINE struct free_fit shift_fits(struct free_fits *fits, struct free_fit last) {
    struct free_fit first = fits->at[0];
    UNROLLED_FOR (i, MOST_SUB_BLOCKS - 1) fits->at[i] = fits->at[i + 1];
    fits->at[MOST_SUB_BLOCKS - 1] = last;
    return first;
}

// One way to assign the codes, and the sums from which least squares finds the best grid for them.
// Values count in steps of the plain grid, from its low end.
struct assignment {
    vfloat codes, squares, products;
};

// How many steps a trial grid clips from one end. The first trial is the plain grid, and the others
// pair three amounts at each end.
INLINE float clipped_steps(int trial, bool at_top) {
    return trial ? 0.45f * (float)(at_top ? (trial - 1) % 3 : (trial - 1) / 3) - 0.35f : 0;
}

// Returns the sum of the values.
INLINE vfloat assign_codes(const struct block *part, vfloat low, vfloat per_step, float top,
                           int first_trial, struct assignment trials[FITS_AT_ONCE]) {
    vfloat sum = splat(0);
    vint lowest = as_int(splat(ROUNDER)), highest = as_int(splat(ROUNDER + top));
    UNROLLED_FOR (i, FITS_AT_ONCE) trials[i] = (struct assignment){sum, sum, sum};
    for (int64_t k = 0; k < part->count; k++) {
        vfloat value = (part->values[k] - low) * per_step;
        sum += value;
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            float below = clipped_steps(first_trial + i, false);
            float stretch = 1 + (below + clipped_steps(first_trial + i, true)) / top;
            vint rounded = as_int(fused(value, splat(stretch), splat(-below)) + ROUNDER);
            vfloat code = as_float(min_int(max_int(rounded, lowest), highest)) - ROUNDER;
            trials[i].codes += code;
            trials[i].squares = fused(code, code, trials[i].squares);
            trials[i].products = fused(code, value, trials[i].products);
        }
    }
    return sum;
}

// The fit is NaN if the sub-block holds anything past `reach`.
INLINE struct free_fit fit_freely(const struct block *part, float top, float reach) {
    enum { TRIALS = 2 * FITS_AT_ONCE };
    struct span span = span_of(part, false);
    vfloat low = at_most(span.low, splat(0)), step = (span.high - low) / top;
    vfloat per_step = 1 / at_least(step, splat(0x1p-100f)), count = splat((float)part->count);
    struct free_fit best = {splat(1), splat(0), splat(0)}; // stays if every value is `low`
    vfloat least_cost = as_float(splat_int(F32_INFINITY));
    for (int first = 0; first < TRIALS; first += FITS_AT_ONCE) {
        struct assignment trials[FITS_AT_ONCE];
        vfloat sum = assign_codes(part, low, per_step, top, first, trials);
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            struct assignment sums = trials[i];
            vfloat spread = count * sums.squares - squared(sums.codes);
            vfloat offset = (sums.squares * sum - sums.codes * sums.products) / spread;
            offset = at_most(pick_float(spread > 0, offset, splat(0)), -low * per_step);
            vfloat explained = sums.products - offset * sums.codes;
            vfloat scale = explained / sums.squares;
            // The squared error, less the sum of the squares of the values.
            vfloat cost = offset * (count * offset - 2 * sum) - scale * explained;
            vint better = (cost < least_cost) & (scale > 0);
            least_cost = pick_float(better, cost, least_cost);
            best = (struct free_fit){pick_float(better, scale, best.scale),
                                     pick_float(better, offset, best.offset),
                                     pick_float(better, sums.codes / count, best.mean_code)};
        }
    }
    vfloat offset = clamp(fused(best.offset, step, low), splat(-reach), splat(0));
    vint holds = at_least(span.high, -low) <= reach;
    return (struct free_fit){pick_float(holds, best.scale * step, not_a_number()),
                             pick_float(holds, offset, not_a_number()), best.mean_code};
}

// ---- The block's grid ------------------------------------------------------------------------

// Rounded down, it could leave the largest fit out of the integers' reach, or become zero.
INLINE vint f16_at_least(vfloat size) {
    vint code = encode_f16(size);
    return pick(decode_f16(code) < size, code + 1, code);
}

// It also sets the block's stored scale and zero, and leaves a fit for each sub-block in `fits`.
INLINE struct grid choose_block_grid(const struct rule *rule, struct sub_block_shape shape,
                                     struct block *block, struct free_fits *fits) {
    vint scale = splat_int(0), depth = scale; // the bits of magnitudes, so that NaN is the largest
    for (int i = 0; i < MOST_SUB_BLOCKS; i++) {
        struct block part = sub_block_of(block, shape.width, i);
        struct free_fit fit = {splat(0), splat(0), splat(0)};
        if (part.count > 0) fit = fit_freely(&part, rule->top, F16_LARGEST * shape.top_minimum);
        scale = max_int(scale, magnitude_bits(fit.scale));
        depth = max_int(depth, magnitude_bits(fit.offset));
        (void)shift_fits(fits, fit);
    }
    block->scale = f16_at_least(as_float(scale) / shape.top_scale);
    block->zero = f16_at_least(as_float(depth) / shape.top_minimum) | 0x8000;
    return (struct grid){decode_f16(block->scale), splat(0), decode_f16(block->zero)};
}

// ---- A sub-block's integers ------------------------------------------------------------------

struct sub_entries {
    vint sub_scale, minimum;
};

// NaN, which comes of a block's scale or offset of zero, gives `low`.
INLINE vint round_within(vfloat value, float low, float high) {
    return round_to_int(pick_float(value > low, at_most(value, splat(high)), splat(low)));
}

// The integers that lie so many steps from a fit. The minimum makes up for the sub-scale's change.
INLINE struct sub_entries entries_near(struct sub_block_shape shape, struct grid whole,
                                       struct free_fit fit, float scale_steps,
                                       float minimum_steps) {
    vint sub_scale = round_within(fit.scale / whole.scale + scale_steps, 1, shape.top_scale);
    vfloat offset = fused(fit.scale - whole.scale * to_float(sub_scale), fit.mean_code, fit.offset);
    vint minimum = round_within(offset / whole.offset + minimum_steps, 0, shape.top_minimum);
    return (struct sub_entries){sub_scale, minimum};
}

// Sets each trial's squared error. Under a scale of zero it is NaN, and so never the least.
INLINE void try_entries(const struct rule *rule, const struct block *part, struct grid whole,
                        int count, const struct sub_entries *trials, vfloat *errors) {
    struct fit fits[FITS_AT_ONCE];
    UNROLLED_FOR (i, count)
        fits[i] = begin_fit(rule, sub_block_grid(whole, trials[i].sub_scale, trials[i].minimum));
    sum_misses(true, part, count, fits);
    UNROLLED_FOR (i, count) errors[i] = fits[i].error * squared(fits[i].grid.scale);
}

INLINE struct sub_entries pick_entries(vint condition, struct sub_entries yes,
                                       struct sub_entries no) {
    return (struct sub_entries){pick(condition, yes.sub_scale, no.sub_scale),
                                pick(condition, yes.minimum, no.minimum)};
}

// The plain rule rounds the sub-scale both ways. A search also tries two steps around in each.
INLINE struct sub_entries choose_sub_entries(const struct rule *rule, struct sub_block_shape shape,
                                             const struct block *part, struct grid whole,
                                             struct free_fit fit) {
    struct sub_entries trials[FITS_AT_ONCE];
    vfloat errors[FITS_AT_ONCE];
    UNROLLED_FOR (i, 2) trials[i] = entries_near(shape, whole, fit, (float)i - 0.5f, 0);
    try_entries(rule, part, whole, 2, trials, errors);
    struct sub_entries best = pick_entries(errors[1] < errors[0], trials[1], trials[0]);
    if (rule->rounding != NIB_ROUNDING_SEARCH) return best;

    vfloat least_error = to_beat(whole.scale, at_most(errors[0], errors[1]));
    for (int steps = -2; steps <= 2; steps++) {
        UNROLLED_FOR (i, FITS_AT_ONCE)
            trials[i] = entries_near(shape, whole, fit, (float)steps, (float)(i - 2));
        try_entries(rule, part, whole, FITS_AT_ONCE, trials, errors);
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            vint better = errors[i] < least_error;
            least_error = pick_float(better, errors[i], least_error);
            best = pick_entries(better, trials[i], best);
        }
    }
    return best;
}

// For each sub-block in turn, after choose_block_grid(). It also sets the stored integers.
INLINE struct encoder choose_sub_block_grid(const struct rule *rule, struct sub_block_shape shape,
                                            struct block *block, int index, struct grid whole,
                                            struct free_fits *fits) {
    struct block part = sub_block_of(block, shape.width, index);
    struct free_fit fit = shift_fits(fits, fits->at[0]);
    struct sub_entries chosen = choose_sub_entries(rule, shape, &part, whole, fit);
    block->sub_scales[index] = chosen.sub_scale;
    block->minimums[index] = chosen.minimum;
    struct encoder encoder =
        integer_encoder(rule, sub_block_grid(whole, chosen.sub_scale, chosen.minimum), false);
    encoder.arithmetic = NIB_F32;
    return encoder;
}

#endif
