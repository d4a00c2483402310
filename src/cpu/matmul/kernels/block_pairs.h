// NVFP4 in `fast`, on a tier that keeps two 16-bit sums in each lane. Its blocks are so short that
// scaling each would take half as long as multiplying it. So a segment is two blocks, the twins,
// which are dealt to the two sums. The step that adds those then applies both scales.
#ifndef NIB_CPU_MATMUL_KERNELS_BLOCK_PAIRS_H
#define NIB_CPU_MATMUL_KERNELS_BLOCK_PAIRS_H

#include "cpu/matmul/kernels/decode.h"

enum {
    BLOCK_BYTES = PANEL + UNIT * PANEL / 2, // packed, with its scales
    TWIN_FACTOR = 64, // makes every scale from 0.125 up a 16-bit integer; activations undo it
};

// A tier that splits its sums also takes each lane's low half from one vector and its high half
// from another, and adds a sum's halves, each times its own 16-bit factor.
#if !SPLIT_SUMS
#define blend_halves(low, high) (low)
#define weigh_halves(sum, factors) (sum)
#endif

INLINE bool joins_twins(const struct cpu_weight *weight, enum form form) {
    return SPLIT_SUMS && form == FORM_BYTES && suits_twins(weight);
}

// `codes` is the first block. The segment's first unit takes the first two of every four inputs of
// both blocks, and its second unit the other two.
INLINE vint decode_twins(const uint8_t *codes, int unit, int vector, int step) {
    const uint8_t *words = codes + (step / 2 * PANEL_VECTORS + vector) * VECTOR + 2 * unit;
    vint word = blend_halves(load(words), load(words + BLOCK_BYTES - 2));
    return decode_bytes(NIB_ELEMENT_E2M1, word, step % 2);
}

// Puts activations in that order. A last block that has no twin stays as it is.
INLINE void deal_to_twins(float *values, int64_t units) {
    for (; units >= 2; units -= 2, values += 2 * UNIT) {
        vint dealt[2][UNIT / LANES];
        UNROLLED_FOR (unit, 2) {
            UNROLLED_FOR (part, UNIT / LANES) {
                const float *from = values + part * LANES + 2 * unit;
                dealt[unit][part] = pick(second_pairs(), load(from + UNIT - 2), load(from));
            }
        }
        UNROLLED_FOR (unit, 2)
            UNROLLED_FOR (part, UNIT / LANES)
                store(values + unit * UNIT + part * LANES, dealt[unit][part]);
    }
}

struct twin_header {
    vfloat scales[2][PANEL_VECTORS]; // times TWIN_FACTOR
    vint factors[PANEL_VECTORS];     // both as 16-bit integers, or negative if they are not such
};

enum { TWIN_HEADER_BYTES = sizeof(struct twin_header) };

// A last block is its own twin.
INLINE void read_twin_scales(const uint8_t *packed, int64_t units, struct twin_header *header) {
    UNROLLED_FOR (twin, 2)
        UNROLLED_FOR (v, PANEL_VECTORS)
            header->scales[twin][v] =
                load_e4m3_scale(packed + twin * (units - 1) * BLOCK_BYTES, v, TWIN_FACTOR);
}

INLINE void find_twin_factors(struct twin_header *header) {
    UNROLLED_FOR (v, PANEL_VECTORS) {
        vfloat first = header->scales[0][v], second = header->scales[1][v];
        vint low = round_to_int(first), high = round_to_int(second);
        vint inexact = (to_float(low) != first) | (to_float(high) != second);
        header->factors[v] = low | shift_left(high, 16) | inexact;
    }
}

// Both ways round the exact sum once.
INLINE vfloat weigh_twins(bool by_factors, const struct twin_header *header, int vector, vint sum) {
    if (by_factors) return to_float(weigh_halves(sum, header->factors[vector]));
    return fused(to_float(weigh_halves(sum, splat_int(1))), header->scales[0][vector],
                 to_float(sum >> 16) * header->scales[1][vector]);
}

#endif
