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

static int32_t largest_magnitude(const void *values, nib_dtype dtype, int64_t count,
                                 bool finite_only) {
    enum { AHEAD = 2048 };
    int32_t limit = finite_only ? F32_INFINITY - 1 : F32_MAGNITUDE;
    vint largest = {0};
    for (int64_t k = 0; k < count; k += LANES) {
        const uint8_t *next = (const uint8_t *)values + k * dtype_bytes(dtype);
        __builtin_prefetch(next + AHEAD);
        vint size = magnitude_bits(load_floats(next, dtype, count - k));
        largest = max_int(largest, size & ~(size > limit));
    }
    return largest_lane(largest);
}

#endif
