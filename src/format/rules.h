// Quantizes a block by its format's scale rule. That has three steps, which a caller may also take
// one at a time: choose_grid(), encode_value(), and decode_value() in format/codecs.h.
#ifndef NIB_FORMAT_RULES_H
#define NIB_FORMAT_RULES_H

#include "format/rules/absmax.h"
#include "format/rules/fitted.h"
#include "format/rules/fp8.h"
#include "format/rules/integer.h"
#include "format/rules/mx.h"
#include "format/rules/nvfp4.h"
#include "format/rules/sub_blocks.h"

// The caller sets `global` and `largest` where they apply.
INLINE struct rule rule_for(const struct view *target, nib_dtype source, nib_rounding rounding) {
    const nib_format *format = &target->format;
    nib_dtype scale_dtype = target->arrays.scale_dtype;
    return (struct rule){.kind = target->rule,
                         .element = format->element,
                         .zero = format->zero,
                         .top = (float)((1 << format->bits) - 1),
                         .rounding = rounding,
                         .scale_dtype = scale_dtype,
                         .arithmetic = scale_dtype == source ? scale_dtype : NIB_F32,
                         .global = 1,
                         .lowest = (float)lowest_level(format),
                         .highest = (float)highest_level(format),
                         .reach = f16_reach(format)};
}

// It also sets the block's stored scale and zero. With sub-blocks this step comes in two parts,
// choose_block_grid() and choose_sub_block_grid().
INLINE struct encoder choose_grid(const struct rule *rule, struct block *block) {
    switch (rule->kind) {
    case RULE_MX: return choose_mx_grid(rule, block);
    case RULE_NVFP4: return choose_nvfp4_grid(rule, block);
    case RULE_FP8: return choose_fp8_grid(rule, block);
    case RULE_FITTED: return choose_fitted_grid(rule, block);
    case RULE_ABSMAX: return choose_absmax_grid(rule, block);
    default: return choose_integer_grid(rule, block);
    }
}

INLINE vint encode_value(const struct rule *rule, const struct encoder *encoder, vfloat value) {
    if (is_fitted(rule->kind)) return encode_level(rule, encoder, value);
    if (rule->kind == RULE_INTEGER)
        return encode_integer(encoder->arithmetic, encoder->grid, encoder->range, value);
    if (rule->kind == RULE_ABSMAX)
        return encode_in_table(element_of(rule->element).entry,
                               pick_float(encoder->usable, value * encoder->reciprocal, splat(0)));
    value = rule->kind == RULE_FP8 ? value / encoder->grid.scale : value * encoder->reciprocal;
    return pick(encoder->usable, encode_minifloat(minifloat_of(rule->element), value),
                splat_int(0));
}

// ---- Whole blocks ----------------------------------------------------------------------------
//
// These restate as constants all that a loop over the values would otherwise branch on.

INLINE void encode_block(const struct rule *rule, const struct encoder *encoder,
                         struct block *block) {
    FOR_EACH_VALUE (k, block) block->codes[k] = encode_value(rule, encoder, block->values[k]);
}

INLINE void quantize_floats(enum rule_kind kind, int element, struct rule rule,
                            struct block *block) {
    rule.kind = kind;
    rule.element = element;
    struct encoder encoder = choose_grid(&rule, block);
    encode_block(&rule, &encoder, block);
}

INLINE void encode_integers(struct rule rule, struct encoder encoder, struct block *block) {
    rule.kind = RULE_INTEGER;
    if (encoder.range.is_vast) {
        encode_block(&rule, &encoder, block);
        return;
    }
    nib_dtype arithmetic = encoder.arithmetic;
    UNROLLED_FOR (dtype, 3) {
        encoder.arithmetic = (nib_dtype)dtype;
        if (arithmetic == encoder.arithmetic) encode_block(&rule, &encoder, block);
    }
}

// Sets a rule's kind of levels: integers from an offset, integers around zero, or IQ4. It returns
// whether that is the kind that it had.
INLINE bool restate_levels(int levels, struct rule *rule) {
    bool was = levels == (rule->zero ? 0 : rule->element == NIB_ELEMENT_IQ4 ? 2 : 1);
    rule->zero = levels == 0 ? NIB_ZERO_OFFSET : NIB_ZERO_NONE;
    rule->element = levels == 2 ? NIB_ELEMENT_IQ4 : NIB_ELEMENT_INT8;
    return was;
}

INLINE void quantize_fitted(struct rule rule, struct block *block) {
    rule.kind = RULE_FITTED;
    UNROLLED_FOR (levels, 3) {
        struct rule known = rule;
        if (!restate_levels(levels, &known)) continue;
        struct encoder encoder = choose_grid(&known, block);
        encode_block(&known, &encoder, block);
    }
}

INLINE void quantize_sub_blocks(struct rule rule, const nib_format *format, struct block *block) {
    struct sub_block_shape shape = sub_block_shape_of(format);
    struct free_fits fits;
    rule.kind = RULE_SUB_BLOCKS;
    UNROLLED_FOR (levels, 3) {
        struct rule known = rule;
        if (!restate_levels(levels, &known)) continue;
        struct grid whole = choose_block_grid(&known, shape, block, &fits);
        for (int i = 0, k = 0; k < block->count; i++) {
            struct encoder encoder = choose_sub_block_grid(&known, shape, block, i, whole, &fits);
            for (int end = k + (int)sub_block_of(block, shape.width, i).count; k < end; k++)
                block->codes[k] = encode_value(&known, &encoder, block->values[k]);
        }
    }
}

INLINE void quantize_in_table(const struct rule *rule, struct block *block) {
    if (rule->element == NIB_ELEMENT_NF4)
        quantize_floats(RULE_ABSMAX, NIB_ELEMENT_NF4, *rule, block);
    else
        quantize_floats(RULE_ABSMAX, NIB_ELEMENT_BNB_FP4, *rule, block);
}

// For the other rules. Back ends keep these four apart, since those above take more registers.
INLINE void quantize_block(const struct rule *rule, struct block *block) {
    if (rule->kind == RULE_INTEGER)
        encode_integers(*rule, choose_integer_grid(rule, block), block);
    else if (rule->kind == RULE_NVFP4)
        quantize_floats(RULE_NVFP4, NIB_ELEMENT_E2M1, *rule, block);
    else if (rule->kind == RULE_FP8)
        quantize_floats(RULE_FP8, NIB_ELEMENT_E4M3, *rule, block);
    else if (rule->element == NIB_ELEMENT_E2M1)
        quantize_floats(RULE_MX, NIB_ELEMENT_E2M1, *rule, block);
    else
        quantize_floats(RULE_MX, NIB_ELEMENT_E4M3, *rule, block);
}

#endif
