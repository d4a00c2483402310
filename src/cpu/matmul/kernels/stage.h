// With 256-bit vectors, some elements decode in half the time a unit at once, by way of memory:
//
// - E4M3 is stored as f16, each vector's even codes and then its odd ones. f16 converts faster from
//   memory than from the halves of a register.
// - A table's codes are stored as floats. Each of a float's bytes is looked up for 32 codes at a
//   time, where whole floats would take two slow permutes and a blend for every 8.
#ifndef NIB_CPU_MATMUL_KERNELS_STAGE_H
#define NIB_CPU_MATMUL_KERNELS_STAGE_H

#include "cpu/matmul/kernels/decode.h"

typedef vint staged_unit[UNIT * PANEL_VECTORS];

INLINE bool is_staged(int source) {
    return LANES == 8 && (source == NIB_ELEMENT_E4M3 || has_table(source));
}

#if LANES == 8
// Gives the values of each lane's eight codes, in order, PANEL_VECTORS apart.
INLINE void look_up_word(const float *table, vint word, vint *values) {
    // Interleaving will take four neighbouring bytes to four lanes, so they come from four lanes.
    const __m128i across = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    word = (vint)_mm256_shuffle_epi8((__m256i)word, _mm256_broadcastsi128_si256(across));
    UNROLLED_FOR (high, 2) {
        __m256i bytes[4], halves[2][2];
        UNROLLED_FOR (b, 4) {
            uint8_t plane[16];
            UNROLLED_FOR (code, 16) plane[code] = ((const uint8_t *)(table + code))[b];
            bytes[b] = (__m256i)look_up_nibbles(plane, word, high);
        }
        UNROLLED_FOR (h, 2) {
            halves[0][h] = _mm256_unpacklo_epi8(bytes[2 * h], bytes[2 * h + 1]);
            halves[1][h] = _mm256_unpackhi_epi8(bytes[2 * h], bytes[2 * h + 1]);
        }
        UNROLLED_FOR (i, 2) {
            vint *pair = values + (4 * high + 2 * i) * PANEL_VECTORS;
            pair[0] = (vint)_mm256_unpacklo_epi16(halves[i][0], halves[i][1]);
            pair[PANEL_VECTORS] = (vint)_mm256_unpackhi_epi16(halves[i][0], halves[i][1]);
        }
    }
}
#else
INLINE void look_up_word(const float *table, vint word, vint *values) {
    (void)table, (void)word, (void)values;
}
#endif

INLINE void stage_unit(int source, const uint8_t *codes, staged_unit staged) {
    static const float NF4[16] = NF4_VALUES(AS_IS), FP4[16] = BNB_FP4_VALUES(AS_IS);
    UNROLLED_FOR (i, source_unit_bytes(source, FORM_FLOATS) / VECTOR) {
        vint word = load(codes + i * VECTOR);
        if (has_table(source))
            look_up_word(source == NIB_ELEMENT_NF4 ? NF4 : FP4, word,
                         staged + i / PANEL_VECTORS * 8 * PANEL_VECTORS + i % PANEL_VECTORS);
        else
            UNROLLED_FOR (odd, 2) staged[2 * i + odd] = e4m3_as_f16(word, odd);
    }
}

// As decode(), from what stage_unit() stored.
INLINE vint decode_staged(int source, const uint8_t *staged, int vector, int step) {
    if (has_table(source)) return decode(WIDENED, FORM_FLOATS, staged, vector, step);
    int half = ((step / 4 * PANEL_VECTORS + vector) * 2 + step % 2) * 2 + step / 2 % 2;
    return as_int(load_f16(staged + half * VECTOR / 2));
}

#endif
