// As quantize_fitted(), for a whole window. Most of its stages are one chain of dependent steps,
// which takes as long as the block's values do unless the chains of several blocks overlap.
#ifndef NIB_CPU_QUANTIZE_KERNELS_FITTED_H
#define NIB_CPU_QUANTIZE_KERNELS_FITTED_H

#include "cpu/quantize/kernels/window.h"
#include "format/rules.h"

enum {
    FITTED_WIDTH = 32,
    FITTED_BLOCKS = LEAST_WINDOW / FITTED_WIDTH,
    FITTED_WORDS = FITTED_WIDTH / 8
};

// Codes of 4 or 5 bits, as their planes hold them.
struct packed_window {
    vint low[FITTED_BLOCKS * FITTED_WORDS], high[LANES > FITTED_BLOCKS ? LANES : FITTED_BLOCKS];
};

// Packs a whole block's codes as it makes them, by way of a byte for each.
INLINE void encode_packed(const struct rule *rule, const struct encoder *encoder, bool clamps,
                          bool has_fifth_bit, const vfloat *values, vint *low, vint *high) {
    vuint biases = (vuint)code_bias(encoder) * 0x01010101, fifths = {0};
    for (int w = 0; w < FITTED_WORDS; w++) {
        vuint bytes[2] = {0}; // of the even values, and of the odd ones
        UNROLLED_FOR (i, 8) {
            vint rounded = round_level(rule, encoder, values[8 * w + i]);
            bytes[i % 2] += (vuint)(clamps ? clamp_level(encoder, rounded) : rounded) << i / 2 * 8;
        }
        UNROLLED_FOR (i, 2) bytes[i] -= biases;
        if (has_fifth_bit) {
            vuint pairs = (bytes[0] >> 4 & 0x01010101) | (bytes[1] >> 3 & 0x02020202);
            fifths = fifths >> 8 | (pairs * 0x01041040 & 0xFF000000);
            UNROLLED_FOR (i, 2) bytes[i] &= 0x0F0F0F0F;
        }
        low[w] = (vint)(bytes[0] | bytes[1] << 4);
    }
    *high = (vint)fifths;
}

// Under an offset, rounding the grid seldom moves its ends by half a step.
INLINE bool needs_clamping(const struct rule *rule, const struct encoder *encoder,
                           struct span span) {
    return !has_offset(rule) ||
           (lane_mask(round_level(rule, encoder, span.low) < encoder->range.lowest) |
            lane_mask(round_level(rule, encoder, span.high) > encoder->range.highest));
}

INLINE struct block fitted_block(vint *values, int64_t columns, bool is_whole, int64_t index) {
    vint *first = values + index * FITTED_WIDTH;
    int64_t count = is_whole ? FITTED_WIDTH : smaller(FITTED_WIDTH, columns - index * FITTED_WIDTH);
    return (struct block){(vfloat *)first, count, .codes = first};
}

// If `packed` is NULL the values become their codes. If not, every block must be whole.
INLINE void quantize_in_stages(const struct quantize_job *job, const struct rule *rule,
                               struct next_rows *next, vint *values, int64_t columns, vint *scales,
                               vint *zeros, struct packed_window *packed) {
    enum { WIDTH = FITTED_WIDTH };
    struct span spans[FITTED_BLOCKS];
    struct grid spanning[FITTED_BLOCKS], grids[FITTED_BLOCKS];
    int64_t count = divide_up(columns, WIDTH);
    for (int64_t i = 0; i < count; i++) {
        prefetch_share_of(job, next, WIDTH / 4);
        struct block block = fitted_block(values, columns, packed, i);
        spans[i] = fitted_span(&block);
    }
    for (int64_t i = 0; i < count; i++) spanning[i] = spanning_grid(rule, spans[i]);
    for (int64_t i = 0; i < count; i++) {
        struct block block = fitted_block(values, columns, packed, i);
        grids[i] = plain_fitted_grid(rule, &block, spanning[i]);
    }
    for (int64_t i = 0; i < count; i++) grids[i] = in_f16(rule, grids[i]);
    for (int64_t i = 0; i < count && rule->rounding == NIB_ROUNDING_SEARCH; i++) {
        struct block block = fitted_block(values, columns, packed, i);
        grids[i] = search_fitted_grid(rule, &block, spanning[i], grids[i]);
    }
    struct encoder encoders[FITTED_BLOCKS];
    for (int64_t i = 0; i < count; i++) {
        struct block block = fitted_block(values, columns, packed, i);
        encoders[i] = fitted_encoder(rule, &block, grids[i]);
        scales[i] = block.scale, zeros[i] = block.zero;
    }
    bool has_fifth_bit = job->target->format.bits == 5;
    for (int64_t i = 0; i < count; i++) {
        struct block block = fitted_block(values, columns, packed, i);
        struct encoder encoder = encoders[i];
        prefetch_share_of(job, next, WIDTH / 4);
        if (!packed)
            encode_block(rule, &encoder, &block);
        else if (needs_clamping(rule, &encoder, spans[i]))
            encode_packed(rule, &encoder, true, has_fifth_bit, block.values,
                          packed->low + i * FITTED_WORDS, packed->high + i);
        else
            encode_packed(rule, &encoder, false, has_fifth_bit, block.values,
                          packed->low + i * FITTED_WORDS, packed->high + i);
    }
}

// It stores the codes, and leaves the blocks' entries waiting from `column` on.
INLINE void quantize_fitted_window(const struct quantize_job *job, struct rule rule,
                                   struct window window, struct next_rows *next, vint *values,
                                   vint *const entries[NIB_PLANE_ROLES], int64_t column) {
    const struct view *target = job->target;
    vint *scales = entries[NIB_PLANE_SCALES] + column, *zeros = entries[NIB_PLANE_ZEROS] + column;
    // Narrower vectors would gain too little for the time that it takes to compile.
    bool packs = LANES > 4 && is_integer(rule.element) && target->format.bits <= 5 &&
                 rule.rounding == NIB_ROUNDING_DEFAULT && window.columns % FITTED_WIDTH == 0;
    struct packed_window packed;
    rule.kind = RULE_FITTED;
    UNROLLED_FOR (levels, 3) {
        struct rule known = rule;
        if (!restate_levels(levels, &known)) continue;
        if (!packs || has_iq4_levels(&known)) {
            quantize_in_stages(job, &known, next, values, window.columns, scales, zeros, NULL);
            continue;
        }
        known.rounding = NIB_ROUNDING_DEFAULT; // as a constant
        quantize_in_stages(job, &known, next, values, window.columns, scales, zeros, &packed);
    }
    if (!packs) {
        store_codes(target, window, values, entries[NIB_PLANE_HIGH_BITS]);
        return;
    }
    store_words(&target->arrays.codes, window, 4, packed.low);
    if (target->format.bits == 5) store_words(&target->arrays.high_bits, window, 1, packed.high);
}

#endif
