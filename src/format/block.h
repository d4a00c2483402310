// A block on its way through a quantizer, and what the scale rules share.
#ifndef NIB_FORMAT_BLOCK_H
#define NIB_FORMAT_BLOCK_H

#include "format/codecs.h"

#include <float.h>

// C++ includers define these as anything with a subscript. So the rules write each code once, in
// order, and never read it back.
#ifndef __cplusplus
typedef const vfloat *block_values;
typedef vint *block_codes;
#endif

struct block {
    block_values values;
    int64_t count;
    block_codes codes; // may be the memory of `values`
    vint scale, zero;  // as they are stored
};

// These loops are unrolled so that their constants are made once, even where the compiler is told
// to leave them inside. The second goes from both ends, which halves a chain of dependent steps.
#ifdef __CUDACC__
#define UNROLL_BY_4
#else
#define UNROLL_BY_4 _Pragma("GCC unroll 4")
#endif
#define FOR_EACH_VALUE(k, block) UNROLL_BY_4 for (int64_t k = 0; k < (block)->count; k++)
#define FOR_EACH_PAIR(k, other, block)                                                             \
    UNROLL_BY_4 for (int64_t k = 0, other = (block)->count - 1; k <= other; k++, other--)

INLINE vint is_finite(vfloat value) { return magnitude_bits(value) < F32_INFINITY; }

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
