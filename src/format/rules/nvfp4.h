// NVFP4's scale: an E4M3 one under a global one.
#ifndef NIB_FORMAT_RULES_NVFP4_H
#define NIB_FORMAT_RULES_NVFP4_H

#include "format/rules/block.h"

INLINE float nvfp4_global_scale(float largest) {
    float scale = largest / (E4M3.largest * E2M1.largest);
    return largest == 0 ? 1 : scale < LEAST_GLOBAL_SCALE ? LEAST_GLOBAL_SCALE : scale;
}

// The largest scale byte under which every element is finite.
INLINE vint top_nvfp4_byte(float global) {
    if (global < 0x1p116f) return splat_int(E4M3_NAN - 1);
    vint byte = encode_minifloat(E4M3, splat(FLT_MAX / E2M1.largest / global));
    return pick(is_finite(E2M1.largest * decode_minifloat(E4M3, byte) * global), byte, byte - 1);
}

// The scales worth trying map the largest magnitude to about 6, or to about 4. With an importance
// any of a binade's may suit the few values that matter.
INLINE vint search_nvfp4(const struct block *block, vint usual, vint top, float global_reciprocal) {
    static const int STEPS[] = {0, -1, 1, 4, 5, -2, 2, 3, 6, 7, -3};
    struct search search = {0};
    vint best = usual;
    for (size_t i = 0; i < (block->importance ? sizeof STEPS / sizeof *STEPS : 5); i++) {
        vint byte = min_int(usual + STEPS[i], top);
        vfloat scale = decode_minifloat(E4M3, byte);
        vfloat error = minifloat_error(E2M1, block, global_reciprocal / scale);
        best = pick(improves(&search, i == 0, scale, error), byte, best);
    }
    return best;
}

INLINE struct encoder choose_nvfp4_grid(const struct rule *rule, struct block *block) {
    float global = rule->global;
    vint largest = largest_magnitude_bits(block), finite = largest < F32_INFINITY;
    vfloat wanted = as_float(largest) / E2M1.largest / global;
    vint byte = encode_minifloat(E4M3, at_least(magnitude(wanted), splat(E4M3.least_normal)));
    vint top = top_nvfp4_byte(global);
    byte = min_int(byte, top);
    if (rule->rounding == NIB_ROUNDING_SEARCH) byte = search_nvfp4(block, byte, top, 1 / global);
    block->scale = pick(finite, byte, splat_int(E4M3_NAN));
    return (struct encoder){.grid = {.scale = decode_e4m3(block->scale)},
                            .usable = finite,
                            .reciprocal = (1 / global) / decode_minifloat(E4M3, byte)};
}

#endif
