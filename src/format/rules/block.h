// A block on its way through a quantizer, and what the scale rules share. Each lane holds a block
// of its own.
#ifndef NIB_FORMAT_RULES_BLOCK_H
#define NIB_FORMAT_RULES_BLOCK_H

#include "format/codecs.h"

// C++ includers define these as anything with a subscript. So the rules write each code once, in
// order, and never read it back.
#ifndef __cplusplus
typedef const vfloat *block_values;
typedef vint *block_codes, *block_entries;
#endif

struct block {
    block_values values;
    int64_t count;
    block_codes codes; // may be the memory of `values`
    vint scale, zero;  // as they are stored
    block_entries sub_scales, minimums;
    const float *importance; // of each value's squared error, from 0 to 1; NULL if all are alike
};

// A term of a sum over a block's values, at the importance of value `k`.
INLINE vfloat weighted(const struct block *block, int64_t k, vfloat term) {
    return block->importance ? term * block->importance[k] : term;
}

// All that a rule is told besides the block.
struct rule {
    enum rule_kind kind;
    int element;
    nib_zero_kind zero;
    float top; // the largest code, of an integer element
    nib_rounding rounding;
    nib_dtype scale_dtype;
    nib_dtype arithmetic; // what each step of an integer rule is rounded to, as PyTorch would
    float global;
    const int32_t *largest; // the bits of the largest magnitude, if the block is only a part of one
    float lowest, highest, reach; // of GGUF's formats: see lowest_level() and f16_reach()
};

// A chosen grid, with what it takes to encode values on it.
struct encoder {
    struct grid grid;
    vint usable;                // if not, the block gets the code of zero
    vfloat reciprocal;          // of the whole scale, for the rules that multiply by it
    struct integer_range range; // this and the next are for integers
    nib_dtype arithmetic;
};

// Unrolled, these loops spend less on counting. The second goes from both ends, which halves a
// chain of dependent steps.
#ifdef __CUDACC__
#define UNROLL_BY_4
#else
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#endif
#define FOR_EACH_VALUE(k, block) UNROLL_BY_4 for (int64_t k = 0; k < (block)->count; k++)
#define FOR_EACH_PAIR(k, other, block)                                                             \
    UNROLL_BY_4 for (int64_t k = 0, other = (block)->count - 1; k <= other; k++, other--)

INLINE vint largest_magnitude_bits(const struct block *block) {
    vint largest = splat_int(0);
    FOR_EACH_PAIR (k, other, block)
        largest = max_int(largest, max_int(magnitude_bits(block->values[k]),
                                           magnitude_bits(block->values[other])));
    return largest;
}

// The squared error of encoding with this reciprocal of a scale, in units of that scale.
INLINE vfloat minifloat_error(struct minifloat type, const struct block *block, vfloat reciprocal) {
    vfloat error = splat(0);
    FOR_EACH_VALUE (k, block) {
        vfloat size = magnitude(block->values[k]) * reciprocal;
        vfloat miss = size - nearest_magnitude(type, size);
        error = fused(weighted(block, k, miss), miss, error);
    }
    return error;
}

// Whether elements can be divided by a float scale.
INLINE vint is_usable(vfloat scale) { return is_finite(scale) & (scale > 0); }

INLINE vint encode_scale(nib_dtype dtype, vfloat scale) {
    return encode_float(dtype, pick_float(is_finite(scale), scale, not_a_number()));
}

// What a candidate's error must be under. The margin is more than rounding can hide, so a winner
// truly beats the plain rule. Where reciprocals would overflow, nothing wins.
INLINE vfloat to_beat(vfloat plain_scale, vfloat plain_error) {
    return pick_float(plain_scale > 0x1p-120f, plain_error * (1 - 0x1p-11f), splat(0));
}

// The best candidate so far, in units of the first, which is the plain rule's.
struct search {
    vfloat first_reciprocal, least_error;
};

// Whether a candidate is the best yet, given its squared error in units of its own scale.
INLINE vint improves(struct search *search, bool first, vfloat scale, vfloat error) {
    if (first) {
        search->first_reciprocal = 1 / scale;
        search->least_error = to_beat(scale, error);
        return splat_int(0);
    }
    vfloat ratio = scale * search->first_reciprocal, total = error * ratio * ratio;
    vint better = (total < search->least_error) & is_usable(scale);
    search->least_error = pick_float(better, total, search->least_error);
    return better;
}

#endif
