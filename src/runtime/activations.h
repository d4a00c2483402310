// Activation and scoring functions, over the vocabulary of format/arithmetic.h. They are our own,
// from fused multiply-adds and divisions alone, so that they give the same bits on every processor.
#ifndef NIB_RUNTIME_ACTIVATIONS_H
#define NIB_RUNTIME_ACTIVATIONS_H

#include "format/codecs.h"
#include "runtime/backend.h"
#include "runtime/numbers.h"

// Coefficients run from the highest power down.
INLINE vfloat polynomial(vfloat x, const float *coefficients, int count) {
    vfloat value = splat(coefficients[0]);
    UNROLLED_FOR (i, count - 1) value = fused(value, x, splat(coefficients[i + 1]));
    return value;
}

INLINE vfloat power_of_two(vint exponent) {
    return as_float(shift_left(exponent + 127, F32_MANTISSA_BITS));
}

INLINE vfloat exponential(vfloat x) {
    // A least-squares fit for |r| <= ln(2) / 2.
    static const float EXP[] = {
        0.00139411263f, 0.00836916242f, 0.0416663527f, 0.166665051f, 0.5f, 1, 1};
    x = at_most(at_least(x, splat(-105)), splat(89));
    vfloat whole = round_to_whole(x * 1.44269504f);
    vfloat r = fused(whole, splat(2.12194440e-4f), fused(whole, splat(-0.693359375f), x));
    // Two factors reach both zero and infinity.
    vint exponent = round_to_int(whole), half = exponent >> 1;
    return polynomial(r, EXP, COUNT(EXP)) * power_of_two(half) * power_of_two(exponent - half);
}

INLINE vfloat times_sigmoid(vfloat value, vfloat x) { return value / (1 + exponential(-x)); }

// It goes through erfc, which keeps the negative tail's relative accuracy.
INLINE vfloat normal_distribution(vfloat x) {
    // A fit of erfc(z) exp(z^2) / t in t = 1 / (1 + z / 2), to a relative 2.3e-7.
    static const float ERFC[] = {-0.0624550134f, 0.29976806f,    -0.515927792f,
                                 0.307849377f,   -0.0450642779f, 0.209638596f,
                                 0.24155125f,    0.282562464f,   0.282077104f};
    vfloat t = 1 / fused(magnitude(x), splat(0.353553391f), splat(1));
    vfloat tail = 0.5f * t * polynomial(t, ERFC, COUNT(ERFC)) * exponential(x * x * -0.5f);
    return pick_float(x < 0, tail, 1 - tail);
}

// Of GELU's tanh form, doubled, since (1 + tanh(u)) / 2 is sigmoid(2u).
#define GELU_TANH_LINEAR 1.59576912f
#define GELU_TANH_CUBIC 0.0713548163f

INLINE vfloat gated(const struct gating *gating, vfloat gate, vfloat up) {
    switch (gating->activation) {
    case NIB_GELU: return gate * normal_distribution(gate) * up;
    case NIB_GELU_TANH:
        return times_sigmoid(gate, gate * fused(gate * gate, splat(GELU_TANH_CUBIC),
                                                splat(GELU_TANH_LINEAR))) *
               up;
    case NIB_CLAMPED_SWIGLU: {
        vfloat limit = splat(gating->swiglu.limit);
        gate = at_most(gate, limit);
        up = at_most(at_least(up, -limit), limit) + gating->swiglu.beta;
        return times_sigmoid(gate, gate * gating->swiglu.alpha) * up;
    }
    case NIB_RELU2: return at_least(up, splat(0)) * at_least(up, splat(0));
    default: return times_sigmoid(gate, gate) * up;
    }
}

// Softmax scores are left for the caller to normalize.
INLINE vfloat score_of(nib_scoring scoring, vfloat logit, float largest_logit) {
    return scoring == NIB_SCORING_SIGMOID ? times_sigmoid(splat(1), logit)
                                          : exponential(logit - largest_logit);
}

#endif
