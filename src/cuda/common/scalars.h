// The shared codecs with one lane to a thread, and a kernel's access to float matrices.
#ifndef NIB_CUDA_COMMON_SCALARS_H
#define NIB_CUDA_COMMON_SCALARS_H

#include "cuda/common/device.h"
#include "runtime/numbers.h"

#include <math.h>
#include <string.h>

#define INLINE static DEVICE
#define UNROLLED_FOR(index, count) UNROLL for (int index = 0; index < (count); index++)

typedef float vfloat;
typedef int32_t vint;

template <typename To, typename From> INLINE To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

INLINE vfloat as_float(vint bits) { return same_bits<vfloat>(bits); }
INLINE vint as_int(vfloat value) { return same_bits<vint>(value); }
INLINE vfloat to_float(vint value) { return (float)value; }
INLINE vfloat splat(float value) { return value; }
INLINE vint splat_int(int32_t value) { return value; }
INLINE vint pick(vint condition, vint yes, vint no) { return condition ? yes : no; }
INLINE unsigned lane_mask(vint condition) { return condition != 0; }
INLINE vfloat fused(vfloat a, vfloat b, vfloat c) { return fmaf(a, b, c); }
INLINE vint min_int(vint a, vint b) { return a < b ? a : b; }
INLINE vint max_int(vint a, vint b) { return a > b ? a : b; }
INLINE vfloat min_float(vfloat a, vfloat b) { return fminf(a, b); }
INLINE vfloat max_float(vfloat a, vfloat b) { return fmaxf(a, b); }
INLINE vint shift_left(vint value, int bits) { return value << bits; }

// An index that is no constant would put the table in memory, so each bit halves it.
INLINE vfloat look_up_floats(const float (&table)[16], vint code) {
    float left[8];
    UNROLLED_FOR (i, 8) left[i] = code & 1 ? table[2 * i + 1] : table[2 * i];
    UNROLLED_FOR (i, 4) left[i] = code & 2 ? left[2 * i + 1] : left[2 * i];
    UNROLLED_FOR (i, 2) left[i] = code & 4 ? left[2 * i + 1] : left[2 * i];
    return code & 8 ? left[1] : left[0];
}

#include "runtime/activations.h"

constexpr int RUN = 8; // 16-bit floats in the widest access

template <typename T> ANYWHERE bool is_aligned(const void *address) {
    return (uintptr_t)address % alignof(T) == 0;
}

// One of the two 16-bit floats in a word.
INLINE float half_of(nib_dtype dtype, uint32_t pair, int half) {
    if (dtype == NIB_F16) return float_from_f16(pair >> 16 * half);
    return as_float((vint)(half ? pair & 0xFFFF0000 : pair << 16));
}

INLINE float float_from_bits(nib_dtype dtype, uint32_t bits) {
    return dtype == NIB_F32 ? as_float((vint)bits) : half_of(dtype, bits, 0);
}

INLINE float load_float(const void *array, nib_dtype dtype, int64_t index) {
    if (dtype == NIB_F32) return ((const float *)array)[index];
    return half_of(dtype, ((const uint16_t *)array)[index], 0);
}

// The first `count` floats, and zeros.
INLINE void load_run(const void *array, nib_dtype dtype, int64_t count, float values[RUN]) {
    if (count < RUN || !is_aligned<words4>(array)) {
        UNROLLED_FOR (i, RUN) values[i] = i < count ? load_float(array, dtype, i) : 0;
    } else if (dtype == NIB_F32) {
        words4 low = ((const words4 *)array)[0], high = ((const words4 *)array)[1];
        UNROLLED_FOR (i, RUN) values[i] = as_float((vint)(i < 4 ? low : high).word[i % 4]);
    } else {
        words4 pairs = *(const words4 *)array;
        UNROLLED_FOR (i, RUN) values[i] = half_of(dtype, pairs.word[i / 2], i % 2);
    }
}

// The first `count` of N values, in one access where it can.
template <int N, typename T> INLINE void store_some(void *array, int64_t count, const T *values) {
    struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) whole {
        T value[N];
    };
    if (count >= N && is_aligned<whole>(array)) {
        whole all;
        UNROLLED_FOR (i, N) all.value[i] = values[i];
        *(whole *)array = all;
    } else {
        UNROLLED_FOR (i, N) {
            if (i < count) ((T *)array)[i] = values[i];
        }
    }
}

// Rounds in hardware, so a NaN's bits are not those that the CPU stores.
template <int N>
INLINE void store_floats(void *array, nib_dtype dtype, int64_t count, const float *values) {
    if (dtype == NIB_F32) return store_some<N>(array, count, values);
    uint16_t halves[N];
    UNROLLED_FOR (i, N / 2) {
        uint32_t pair = pair_from_floats(dtype, values[2 * i], values[2 * i + 1]);
        halves[2 * i] = (uint16_t)pair;
        halves[2 * i + 1] = (uint16_t)(pair >> 16);
    }
    store_some<N>(array, count, halves);
}

// The exponent of a float's binade, kept where both its power of two and the inverse are normal.
INLINE int binade_of(float value) {
    return min_int(max_int((magnitude_bits(value) >> F32_MANTISSA_BITS) - 127, -126), 126);
}

// The power of two that brings `largest` near the top of f16, to leave the most room below it.
INLINE int f16_shift_for(float largest) { return min_int(14 - binade_of(largest), 126); }

// ---- Threads ---------------------------------------------------------------------------------

INLINE int lane_index() { return (int)((uint32_t)thread_index() % WARP); }
INLINE int warp_index() { return (int)((uint32_t)thread_index() / WARP); }

// Counts through the grid's first dimension.
INLINE int64_t global_thread(int block_threads) {
    return (int64_t)block_index().x * block_threads + thread_index();
}

// Gives every lane the same result, if `combine` is commutative.
template <typename T, typename Combine> INLINE T reduce_warp(T value, Combine combine) {
    struct words {
        uint32_t word[sizeof(T) / 4];
    };
    UNROLLED_FOR (round, 5) {
        words other = same_bits<words>(value);
        UNROLLED_FOR (i, (int)(sizeof(T) / 4))
            other.word[i] = shuffle_xor(other.word[i], 1 << round);
        value = combine(value, same_bits<T>(other));
    }
    return value;
}

INLINE int32_t warp_max(int32_t value) {
    return reduce_warp(value, [](int32_t a, int32_t b) { return max_int(a, b); });
}

#endif
