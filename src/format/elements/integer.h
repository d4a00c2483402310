// Elements that are small unsigned integers.
#ifndef NIB_FORMAT_ELEMENTS_INTEGER_H
#define NIB_FORMAT_ELEMENTS_INTEGER_H

#include "format/arithmetic.h"

INLINE vfloat integer_value(bool has_offset, vint code, struct grid grid) {
    if (has_offset) return fused(to_float(code), grid.scale, grid.offset);
    return (to_float(code) - grid.zero) * grid.scale;
}

// As round_to_dtype, for a quotient that is far from the ends of the dtype's range, or that rounds
// to zero anyway. This is Veltkamp's splitting, whose ties go to even.
INLINE vfloat round_quotient(nib_dtype dtype, vfloat quotient) {
    if (dtype == NIB_F32) return quotient;
    quotient =
        at_most(quotient, splat(1024)); // past every code, and keeps infinity from making NaN
    vfloat spread = quotient * (dtype == NIB_F16 ? 0x1p13f + 1 : 0x1p16f + 1);
    return spread - (spread - quotient);
}

// How many steps of the grid from `start` stay finite, up to `steps`.
INLINE vfloat finite_steps(struct grid grid, vfloat start, vfloat steps) {
    vfloat room = round_to_whole(at_most(FLT_MAX / grid.scale - start / grid.scale, steps));
    room = pick_float(is_finite(fused(room, grid.scale, start)), room, room - 1);
    return pick_float(is_finite(fused(steps, grid.scale, start)), steps, room);
}

// The codes that a grid may give. Near the end of f32's range, which `is_vast` allows for,
// differences are taken in halves, and codes that would be infinite are left out.
struct integer_range {
    bool is_vast;
    vfloat part;
    vint lowest, highest; // once ROUNDER is added
};

// A grid that is not `usable` gives only the code of zero. `top` is the largest code.
INLINE struct integer_range integer_range_of(struct grid grid, float top, bool is_vast,
                                             vint usable) {
    vfloat below = grid.zero, above = top - grid.zero, part = splat(1);
    if (is_vast) {
        below = finite_steps(grid, splat(0), below);
        above = finite_steps(grid, grid.offset, above);
        part = pick_float(grid.scale > 0x1p100f, splat(0.5f), part);
    }
    vint zero = as_int(splat(ROUNDER));
    return (struct integer_range){is_vast, part, pick(usable, as_int(ROUNDER - below), zero),
                                  pick(usable, as_int(ROUNDER + above), zero)};
}

// The quotient is rounded to `arithmetic` first.
INLINE vint encode_integer(nib_dtype arithmetic, struct grid grid, struct integer_range range,
                           vfloat value) {
    vfloat part = range.is_vast ? range.part : splat(1);
    vfloat distance = value * part - grid.offset * part;
    vfloat steps = round_quotient(arithmetic, distance / (grid.scale * part));
    // Past the range of ROUNDER, the bits still order as the values do.
    return min_int(max_int(as_int(steps + ROUNDER), range.lowest), range.highest) -
           as_int(ROUNDER - grid.zero);
}

#endif
