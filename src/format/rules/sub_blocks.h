// Grids in two levels, as in GGUF's K formats. A block has an f16 scale and any f16 offset, and
// each of its sub-blocks multiplies them by small integers of its own.
//
// Each sub-block is first fitted as if its grid were free. The largest fits then set the block's
// floats, and each sub-block takes the best integers near its fit.
#ifndef NIB_FORMAT_RULES_SUB_BLOCKS_H
#define NIB_FORMAT_RULES_SUB_BLOCKS_H

#include "format/rules/levels.h"

enum { MOST_SUB_BLOCKS = 16 };

struct sub_block_shape {
    int width;
    float least_scale, top_scale, top_minimum; // the ends of the integers
};

// With an offset a sub-scale of 0 gains nothing, since the first code already gives the offset.
INLINE struct sub_block_shape sub_block_shape_of(const nib_format *format) {
    return (struct sub_block_shape){(int)group_columns(format),
                                    format->zero ? 1
                                                 : (float)least_entry(format, NIB_PLANE_SUB_SCALES),
                                    (float)largest_entry(format, NIB_PLANE_SUB_SCALES),
                                    (float)largest_entry(format, NIB_PLANE_MINIMUMS)};
}

// For reading only. It is empty past the end of a short block.
INLINE struct block sub_block_of(const struct block *block, int width, int index) {
    int64_t first = (int64_t)index * width, left = block->count - first;
    return (struct block){.values = block->values + first,
                          .count = left < width ? left : width,
                          .importance = block->importance ? block->importance + first : NULL};
}

// ---- Free fits -------------------------------------------------------------------------------

struct free_fits {
    struct free_fit at[MOST_SUB_BLOCKS];
};

#ifdef __CUDACC__
// A GPU thread cannot index its registers, so it passes over them all.
INLINE void keep_fit(struct free_fits *fits, int index, struct free_fit fit) {
    UNROLLED_FOR (i, MOST_SUB_BLOCKS) fits->at[i] = pick_fit(i >= index, fit, fits->at[i]);
}

INLINE struct free_fit kept_fit(const struct free_fits *fits, int index) {
    struct free_fit fit = fits->at[0];
    UNROLLED_FOR (i, MOST_SUB_BLOCKS) fit = pick_fit(i == index, fits->at[i], fit);
    return fit;
}
#else
INLINE void keep_fit(struct free_fits *fits, int index, struct free_fit fit) {
    fits->at[index] = fit;
}
INLINE struct free_fit kept_fit(const struct free_fits *fits, int index) { return fits->at[index]; }
#endif

// The offset is never positive, since all of a block's share one sign.
INLINE struct free_fit fit_sub_block(const struct rule *rule, const struct block *part) {
    struct span span = span_of(part, false);
    if (has_offset(rule)) span.low = at_most(span.low, splat(0));
    return fit_freely(rule, part, spanning_grid(rule, span), 0, 0);
}

// ---- The block's grid ------------------------------------------------------------------------

// Rounded down, it could leave the largest fit out of the integers' reach, or become zero.
INLINE vint f16_at_least(vfloat size) {
    size = at_most(size, splat(F16_LARGEST));
    vint code = encode_f16(size);
    return pick(decode_f16(code) < size, code + 1, code);
}

// It also sets the block's stored scale and zero, and leaves a fit for each sub-block in `fits`.
INLINE struct grid choose_block_grid(const struct rule *rule, struct sub_block_shape shape,
                                     struct block *block, struct free_fits *fits) {
    vint widest = splat_int(0), depth = widest; // the bits of floats, so that NaN is the largest
    for (int i = 0; (int64_t)i * shape.width < block->count; i++) {
        struct block part = sub_block_of(block, shape.width, i);
        struct free_fit fit = fit_sub_block(rule, &part);
        widest =
            pick(magnitude_bits(fit.scale) > (widest & F32_MAGNITUDE), as_int(fit.scale), widest);
        depth = max_int(depth, magnitude_bits(fit.offset));
        keep_fit(fits, i, fit);
    }
    // The widest fit takes the integer that lies farthest from zero.
    vfloat scale = as_float(widest) / (has_offset(rule) ? shape.top_scale : shape.least_scale);
    block->scale =
        f16_at_least(magnitude(scale)) | pick(scale < 0, splat_int(0x8000), splat_int(0));
    block->zero = has_offset(rule) ? f16_at_least(as_float(depth) / shape.top_minimum) | 0x8000
                                   : splat_int(0);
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
INLINE struct sub_entries entries_near(const struct rule *rule, struct sub_block_shape shape,
                                       struct grid whole, struct free_fit fit, float scale_steps,
                                       float minimum_steps) {
    vint sub_scale =
        round_within(fit.scale / whole.scale + scale_steps, shape.least_scale, shape.top_scale);
    if (!has_offset(rule)) return (struct sub_entries){sub_scale, splat_int(0)};
    vfloat offset =
        fused(fit.scale - whole.scale * to_float(sub_scale), fit.mean_level, fit.offset);
    vint minimum = round_within(offset / whole.offset + minimum_steps, 0, shape.top_minimum);
    return (struct sub_entries){sub_scale, minimum};
}

INLINE void try_entries(const struct rule *rule, const struct block *part, struct grid whole,
                        int count, const struct sub_entries *trials, vfloat *errors) {
    struct grid grids[FITS_AT_ONCE];
    UNROLLED_FOR (i, count)
        grids[i] = sub_block_grid(whole, trials[i].sub_scale, trials[i].minimum);
    measure_grids(rule, part, count, grids, errors);
}

INLINE struct sub_entries pick_entries(vint condition, struct sub_entries yes,
                                       struct sub_entries no) {
    return (struct sub_entries){pick(condition, yes.sub_scale, no.sub_scale),
                                pick(condition, yes.minimum, no.minimum)};
}

// The plain rule rounds the sub-scale both ways. A search also tries two steps around in both
// integers, or seven in a sub-scale that has no minimum.
INLINE struct sub_entries choose_sub_entries(const struct rule *rule, struct sub_block_shape shape,
                                             const struct block *part, struct grid whole,
                                             struct free_fit fit) {
    struct sub_entries trials[FITS_AT_ONCE];
    vfloat errors[FITS_AT_ONCE];
    UNROLLED_FOR (i, 2) trials[i] = entries_near(rule, shape, whole, fit, (float)i - 0.5f, 0);
    try_entries(rule, part, whole, 2, trials, errors);
    struct sub_entries best = pick_entries(errors[1] < errors[0], trials[1], trials[0]);
    if (rule->rounding != NIB_ROUNDING_SEARCH) return best;

    vfloat least_error = to_beat(splat(1), at_most(errors[0], errors[1]));
    int turns = has_offset(rule) ? 2 : 1;
    for (int turn = -turns; turn <= turns; turn++) {
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            int steps = has_offset(rule) ? turn : turn * FITS_AT_ONCE + i - 2;
            trials[i] = entries_near(rule, shape, whole, fit, (float)steps, (float)(i - 2));
        }
        try_entries(rule, part, whole, FITS_AT_ONCE, trials, errors);
        UNROLLED_FOR (i, FITS_AT_ONCE) {
            vint better = errors[i] < least_error;
            least_error = pick_float(better, errors[i], least_error);
            best = pick_entries(better, trials[i], best);
        }
    }
    return best;
}

// Sets the stored integers.
INLINE struct encoder keep_sub_entries(const struct rule *rule, struct block *block, int index,
                                       struct grid whole, struct sub_entries chosen) {
    block->sub_scales[index] = chosen.sub_scale & 0xFF;
    if (has_offset(rule)) block->minimums[index] = chosen.minimum;
    return level_encoder(rule, sub_block_grid(whole, chosen.sub_scale, chosen.minimum));
}

// For each sub-block, after choose_block_grid(). It also sets the stored integers.
INLINE struct encoder choose_sub_block_grid(const struct rule *rule, struct sub_block_shape shape,
                                            struct block *block, int index, struct grid whole,
                                            const struct free_fits *fits) {
    struct block part = sub_block_of(block, shape.width, index);
    return keep_sub_entries(rule, block, index, whole,
                            choose_sub_entries(rule, shape, &part, whole, kept_fit(fits, index)));
}

#endif
