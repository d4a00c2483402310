// Arithmetic on f32, lane by lane.
//
// The elements and the scale rules use only C's operators and a few functions (as_float, as_int,
// splat, splat_int, pick, lane_mask, fused, min_int, max_int, min_float, max_float, to_float,
// look_up_floats) on `vfloat` and `vint`. The includer defines those at any width, and a CPU tier
// also look_up_nibbles, so that every back end makes its bytes from one source. A comparison gives
// -1 in a vector and 1 in a scalar, so its result may only go to `&`, `pick` and `lane_mask`.
#ifndef NIB_FORMAT_ARITHMETIC_H
#define NIB_FORMAT_ARITHMETIC_H

#include "format/format.h"

#include <float.h>

enum {
    F32_MANTISSA_BITS = 23,
    F32_MANTISSA = 0x007FFFFF,
    F32_INFINITY = 0x7F800000,
    F32_NAN = 0x7FC00000,
    F32_MAGNITUDE = 0x7FFFFFFF,
};

// Adding this rounds a float below 2^22 to an integer, which then fills its low bits.
#define ROUNDER 0x1.8p23f

// Magnitudes order as their bits do, with NaN above infinity.
INLINE vint magnitude_bits(vfloat value) { return as_int(value) & F32_MAGNITUDE; }
INLINE vfloat magnitude(vfloat value) { return as_float(magnitude_bits(value)); }
INLINE vint is_nan(vfloat value) { return magnitude_bits(value) > F32_INFINITY; }
INLINE vint is_finite(vfloat value) { return magnitude_bits(value) < F32_INFINITY; }
INLINE vfloat not_a_number(void) { return as_float(splat_int(F32_NAN)); }

INLINE vfloat pick_float(vint condition, vfloat yes, vfloat no) {
    return as_float(pick(condition, as_int(yes), as_int(no)));
}

// Both leave NaN in `value` as it is.
INLINE vfloat at_most(vfloat value, vfloat top) { return pick_float(value > top, top, value); }
INLINE vfloat at_least(vfloat value, vfloat low) { return pick_float(value < low, low, value); }

INLINE vfloat clamp(vfloat value, vfloat low, vfloat high) {
    return at_most(at_least(value, low), high);
}

INLINE vfloat squared(vfloat value) { return value * value; }

INLINE vfloat round_to_whole(vfloat value) { return (value + ROUNDER) - ROUNDER; }
INLINE vint round_to_int(vfloat value) { return as_int(value + ROUNDER) - as_int(splat(ROUNDER)); }

// A code stands for (its element - zero) * scale + offset.
struct grid {
    vfloat scale, zero, offset;
};

#endif
