// Vector types at the tier's width, and what needs no particular instruction set.
// A header of vectors, such as portable.h, defines LANES, includes this, and adds its operations.
#ifndef NIB_CPU_TIERS_VECTORS_H
#define NIB_CPU_TIERS_VECTORS_H

#include "runtime/backend.h"
#include "runtime/context.h"

#include <string.h>

// Unrolling takes minutes in instrumented builds, and in the tests that build the library again.
#ifndef __has_feature
#define __has_feature(name) 0 // NOLINT: gcc 12 lacks it, and clang has no __SANITIZE_ADDRESS__
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer) ||                           \
    defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer) || defined(NIB_ROLLED)
#define INSTRUMENTED
#define INLINE static inline __attribute__((unused))
#define UNROLL
#else
#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLL _Pragma("GCC unroll 32")
#endif

#define KEEP_LOADS_BELOW() __asm__ volatile("" ::: "memory")

// Settles a sum in a register. Without it gcc regroups a chain of additions, and copies a loop's
// sums in every turn for the sake of what follows the loop.
#if defined(__AVX2__) && !defined(NIB_SIMULATED)
#define PIN(sum) __asm__ volatile("" : "+v"(sum))
#else
#define PIN(sum) (void)(sum)
#endif

// For loops whose constant bounds let their arrays live in registers.
#define UNROLLED_FOR(index, count) UNROLL for (int index = 0; index < (count); index++)

enum { VECTOR = 4 * LANES };

typedef float vfloat __attribute__((vector_size(VECTOR)));
typedef int32_t vint __attribute__((vector_size(VECTOR)));
typedef uint32_t vuint __attribute__((vector_size(VECTOR)));
typedef int16_t vshort __attribute__((vector_size(VECTOR)));
typedef uint16_t vushort __attribute__((vector_size(VECTOR)));
typedef uint8_t vubyte __attribute__((vector_size(VECTOR)));

INLINE vfloat as_float(vint bits) { return (vfloat)bits; }
INLINE vint as_int(vfloat value) { return (vint)value; }
INLINE vfloat to_float(vint value) { return __builtin_convertvector(value, vfloat); }
INLINE vint splat_int(int32_t value) { return value + (vint){0}; }
INLINE vfloat splat(float value) { return value - (vfloat){0}; }

// Vector shifts wrap, but only the unsigned ones say so to a sanitizer.
INLINE vint shift_left(vint value, int bits) { return (vint)((vuint)value << bits); }
INLINE vint shift_right(vint value, int bits) { return (vint)((vuint)value >> bits); }

INLINE vint wrapping_sum(vint a, vint b) { return (vint)((vuint)a + (vuint)b); }

INLINE vint add_shorts(vint a, vint b) { return (vint)((vushort)a + (vushort)b); }

// The low or high nibble of every byte. Only Arm shifts bytes, and it alone has 4 lanes.
INLINE vint nibbles_of(vint bytes, int high) {
    if (high && LANES == 4) return (vint)((vubyte)bytes >> 4);
    return shift_right(bytes, 4 * high) & 0x0F0F0F0F;
}

// `condition` is a comparison's result.
INLINE vint pick(vint condition, vint yes, vint no) {
    return (condition & yes) | (~condition & no);
}

INLINE vint load(const void *memory) {
    vint value;
    memcpy(&value, memory, sizeof value);
    return value;
}

INLINE void store(void *memory, vint value) { memcpy(memory, &value, sizeof value); }

INLINE vint broadcast(const void *word) {
    int32_t value;
    memcpy(&value, word, sizeof value);
    return splat_int(value);
}

INLINE vint lane_numbers(void) {
    static const int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(NUMBERS);
}

#endif
