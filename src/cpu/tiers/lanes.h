// Moves data between memory and lanes, and across lanes.
#ifndef NIB_CPU_TIERS_LANES_H
#define NIB_CPU_TIERS_LANES_H

#include "format/codecs.h"

enum { SHUFFLE_ROUNDS = LANES == 16 ? 4 : LANES == 8 ? 3 : 2 };

INLINE void transpose(vint rows[LANES]) {
    UNROLLED_FOR (round, SHUFFLE_ROUNDS) {
        vint next[LANES];
        UNROLLED_FOR (i, LANES / 2) {
            next[i] = evens(round, rows[2 * i], rows[2 * i + 1]);
            next[i + LANES / 2] = odds(round, rows[2 * i], rows[2 * i + 1]);
        }
        UNROLLED_FOR (i, LANES) rows[i] = next[i];
    }
}

enum reduction { REDUCE_SUM, REDUCE_MAX };

// Reduces `count` rows, a power of two, into the first lanes. It overwrites them.
INLINE vint reduce_rows(enum reduction reduction, vint *rows, int count) {
    UNROLLED_FOR (round, SHUFFLE_ROUNDS) {
        const int left = count >> round, pairs = left > 1 ? left / 2 : 1;
        UNROLLED_FOR (i, pairs) {
            vint a = evens(round, rows[2 * i], rows[2 * i + (left > 1)]);
            vint b = odds(round, rows[2 * i], rows[2 * i + (left > 1)]);
            rows[i] = reduction == REDUCE_SUM ? wrapping_sum(a, b) : max_int(a, b);
        }
    }
    return rows[0];
}

// Lane i of the result reduces rows[i], at a few operations a row. It overwrites `rows`.
INLINE vint reduce_each(enum reduction reduction, vint rows[LANES]) {
    return reduce_rows(reduction, rows, LANES);
}

// The same for only the first `count` rows, which is quicker if they are few.
INLINE vint reduce_first(enum reduction reduction, const vint *rows, int count) {
    enum { FEW = 4 };
    vint filled[LANES];
    UNROLLED_FOR (i, FEW) filled[i] = rows[i < count ? i : 0];
    if (count <= FEW) return reduce_rows(reduction, filled, FEW);
    UNROLLED_FOR (i, LANES) filled[i] = rows[i < count ? i : 0];
    return reduce_each(reduction, filled);
}

INLINE int32_t largest_lane(vint values) {
    UNROLLED_FOR (round, SHUFFLE_ROUNDS)
        values = max_int(evens(round, values, values), odds(round, values, values));
    return values[0];
}

// These three find the least magnitude above zero among floats, or else infinity. Its bits are kept
// less one, which makes a zero the largest.
INLINE vint no_least(void) { return splat_int(F32_INFINITY - 1); }

INLINE vint lower_least(vint least, vint bits) {
    return min_int(least, ((bits & F32_MAGNITUDE) - 1) & F32_MAGNITUDE);
}

INLINE float least_magnitude(vint least) {
    return as_float(splat_int(1 - largest_lane(-least)))[0];
}

// One entry of 1, 2 or 4 bytes per lane.
INLINE void store_entries(void *memory, int64_t bytes, vint entries) {
    if (bytes == 1)
        store_bytes(memory, entries);
    else if (bytes == 2)
        store_halves(memory, entries);
    else
        store(memory, entries);
}

// The first `bytes` of a vector, and zeros. Neither touches memory past them.
#ifndef MASKS_BYTES
INLINE vint load_part(const void *memory, int64_t bytes) {
    vint value = {0};
    memcpy(&value, memory, (size_t)bytes);
    return value;
}

INLINE void store_part(void *memory, int64_t bytes, vint value) {
    memcpy(memory, &value, (size_t)bytes);
}
#endif

INLINE vint load_clipped(const void *memory, int64_t bytes) {
    return bytes >= VECTOR ? load(memory) : load_part(memory, bytes);
}

INLINE void store_clipped(void *memory, int64_t bytes, vint value) {
    if (bytes >= VECTOR)
        store(memory, value);
    else
        store_part(memory, bytes, value);
}

// The first `count` floats, and zeros.
INLINE vfloat load_floats(const void *memory, nib_dtype dtype, int64_t count) {
    vint part;
    if (count < LANES) {
        part = load_clipped(memory, count * dtype_bytes(dtype));
        memory = &part;
    }
    if (dtype == NIB_F32) return as_float(load(memory));
    return dtype == NIB_F16 ? load_f16(memory) : decode_bf16(widen_halves(memory));
}

// Every NaN is stored alike, since CPUs differ in which one an operation passes on.
INLINE void store_floats(void *memory, nib_dtype dtype, int64_t count, vfloat values) {
    vint part = {0};
    void *whole = count < LANES ? &part : memory;
    if (dtype == NIB_F32)
        store(whole, encode_float(NIB_F32, values));
    else if (dtype == NIB_F16)
        store_f16(whole, as_float(encode_float(NIB_F32, values)));
    else
        store_halves(whole, encode_bf16(values));
    if (count < LANES) store_part(memory, count * dtype_bytes(dtype), part);
}

#endif
