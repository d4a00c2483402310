// Converts and scans arrays of floats.
#ifndef NIB_CPU_QUANTIZE_KERNELS_FLOATS_H
#define NIB_CPU_QUANTIZE_KERNELS_FLOATS_H

#include "cpu/tiers/lanes.h"

INLINE void convert_as(uint8_t *to, nib_dtype to_dtype, const uint8_t *from, nib_dtype from_dtype,
                       int64_t count) {
    int64_t to_bytes = dtype_bytes(to_dtype), from_bytes = dtype_bytes(from_dtype), k = 0;
    for (; k + LANES <= count; k += LANES)
        store_floats(to + k * to_bytes, to_dtype, LANES,
                     load_floats(from + k * from_bytes, from_dtype, LANES));
    if (k < count)
        store_floats(to + k * to_bytes, to_dtype, count - k,
                     load_floats(from + k * from_bytes, from_dtype, count - k));
}

static void convert(void *to, nib_dtype to_dtype, const void *from, nib_dtype from_dtype,
                    int64_t count) {
    UNROLLED_FOR (i, 3) {
        UNROLLED_FOR (j, 3) {
            if (to_dtype == (nib_dtype)i && from_dtype == (nib_dtype)j)
                convert_as(to, (nib_dtype)i, from, (nib_dtype)j, count);
        }
    }
}

INLINE vint magnitudes_up_to(int32_t limit, vfloat values) {
    vint size = magnitude_bits(values);
    return size & ~(size > limit);
}

static int32_t largest_magnitude(const void *values, nib_dtype dtype, int64_t count,
                                 bool finite_only) {
    enum { AHEAD = 2048 };
    int32_t limit = finite_only ? F32_INFINITY - 1 : F32_MAGNITUDE;
    const uint8_t *next = values;
    vint largest = {0};
    for (; count >= LANES; count -= LANES, next += (int64_t)LANES * dtype_bytes(dtype)) {
        __builtin_prefetch(next + AHEAD);
        largest = max_int(largest, magnitudes_up_to(limit, load_floats(next, dtype, LANES)));
    }
    if (count) largest = max_int(largest, magnitudes_up_to(limit, load_floats(next, dtype, count)));
    return largest_lane(largest);
}

#endif
