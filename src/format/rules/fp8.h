// FP8's scale: a float.
#ifndef NIB_FORMAT_RULES_FP8_H
#define NIB_FORMAT_RULES_FP8_H

#include "format/rules/block.h"

// Rounds a scale, and keeps 448 times it finite.
INLINE vfloat fp8_scale(nib_dtype dtype, vfloat wanted) {
    return round_to_dtype(
        dtype, pick_float(is_finite(wanted), at_most(wanted, splat(0x1.22p119f)), wanted));
}

// What rounding to E4M3's four digits takes from a value, as if there were no subnormals. The
// product keeps only those digits of the value that is added in it.
INLINE vfloat e4m3_miss(vfloat value) {
    vfloat spread = splat(0x1p20f + 1);
    return fused(value, spread, -(value * spread));
}

// Scales one binade apart are alike, so the candidates spread over that range.
INLINE vfloat search_fp8(nib_dtype dtype, const struct block *block, vfloat usual) {
    enum { CANDIDATES = 8 };
    vfloat scales[CANDIDATES], reciprocals[CANDIDATES], errors[CANDIDATES];
    for (int i = 0; i < CANDIDATES; i++) {
        scales[i] = fp8_scale(dtype, usual * (1 + (float)i / (float)CANDIDATES));
        reciprocals[i] = 1 / scales[i];
        // All but the plain scale are charged the most that subnormals could add.
        errors[i] = splat(i ? (float)block->count * 0x1p-20f : 0);
    }
    // Side by side, since each sum over a long block waits on itself.
    for (int64_t k = 0; k < block->count; k++) {
        vfloat value = block->values[k];
        for (int i = 0; i < CANDIDATES; i++) {
            vfloat miss = e4m3_miss(value * reciprocals[i]);
            errors[i] = fused(weighted(block, k, miss), miss, errors[i]);
        }
    }
    struct search search = {0};
    vfloat best = usual;
    for (int i = 0; i < CANDIDATES; i++)
        best = pick_float(improves(&search, i == 0, scales[i], errors[i]), scales[i], best);
    return best;
}

INLINE struct encoder choose_fp8_grid(const struct rule *rule, struct block *block) {
    vint largest = rule->largest ? splat_int(*rule->largest) : largest_magnitude_bits(block);
    vfloat scale = fp8_scale(rule->scale_dtype, as_float(largest) / E4M3.largest);
    if (rule->rounding == NIB_ROUNDING_SEARCH && !rule->largest)
        scale = search_fp8(rule->scale_dtype, block, scale);
    block->scale = encode_scale(rule->scale_dtype, scale);
    return (struct encoder){.grid = {.scale = scale}, .usable = is_usable(scale)};
}

#endif
