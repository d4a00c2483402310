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

// bf16 goes two to a lane, as it lies in memory. `bias` is added to each magnitude's bits.
INLINE int32_t largest_biased(const uint8_t *next, nib_dtype dtype, int64_t count, int32_t bias) {
    enum { AHEAD = 2048 };
    bool in_pairs = dtype == NIB_BF16;
    int64_t step = in_pairs ? 2 * LANES : LANES;
    int32_t mask = in_pairs ? 0x7FFF7FFF : F32_MAGNITUDE;
    vint biases = splat_int(in_pairs ? bias | bias >> 16 : bias), high = splat_int(bias),
         low = high;
    for (; count > 0; count -= step, next += step * dtype_bytes(dtype)) {
        __builtin_prefetch(next + AHEAD);
        vint bits =
            in_pairs ? load_clipped(next, 2 * count) : as_int(load_floats(next, dtype, count));
        bits = wrapping_sum(bits & mask, biases);
        high = max_int(high, bits);
        if (in_pairs) low = max_int(low, shift_left(bits, 16));
    }
    return largest_lane(in_pairs ? max_int(high & ~0xFFFF, low) : high);
}

static int32_t largest_magnitude(const void *values, nib_dtype dtype, int64_t count,
                                 bool finite_only) {
    // One more in the exponent carries infinity and NaN into the sign, below all that is finite.
    int32_t bias = finite_only ? 1 << F32_MANTISSA_BITS : 0, largest = bias;
    UNROLLED_FOR (known, 3) {
        if (dtype == (nib_dtype)known)
            largest = largest_biased(values, (nib_dtype)known, count, bias);
    }
    return largest - bias;
}

#endif
