// Multiplies E4M3 and bf16 weights by bf16 activations two inputs at a time, with AVX-512's
// vdpbf16ps. That instruction is two fused multiply-adds, so the bits are those of FORM_FLOATS.
#ifndef NIB_CPU_TIERS_OVERRIDES_BF16_PAIRS_H
#define NIB_CPU_TIERS_OVERRIDES_BF16_PAIRS_H

#include "cpu/matmul/kernels/table.h"

INLINE vint dot_bf16(vint sum, vint weights, vint inputs) {
    ACCUMULATE("vdpbf16ps", sum, weights, inputs,
               _mm512_dpbf16_ps(as_float(sum), (__m512bh)weights, (__m512bh)inputs));
    return sum;
}

// Every E4M3 value over 256 is a bf16 value. A subnormal code has 0 to 2 zeros to shift out.
#define ZEROS(code) ((code) < 2 ? 2 : (code) < 4 ? 1 : 0)
#define AS_BF16(code)                                                                              \
    ((code) >= 8 ? ((code) << 4) + (112 << 7)                                                      \
     : (code)    ? ((code) << (5 + ZEROS(code))) + ((111 - ZEROS(code)) << 7)                      \
                 : 0)
#define BYTES_2(code, shift)                                                                       \
    (uint8_t)(AS_BF16(code) >> (shift)), (uint8_t)(AS_BF16((code) + 1) >> (shift))
#define BYTES_8(code, shift)                                                                       \
    BYTES_2(code, shift), BYTES_2((code) + 2, shift), BYTES_2((code) + 4, shift),                  \
        BYTES_2((code) + 6, shift)
#define BYTES_32(code, shift)                                                                      \
    BYTES_8(code, shift), BYTES_8((code) + 8, shift), BYTES_8((code) + 16, shift),                 \
        BYTES_8((code) + 24, shift)
#define BYTES_128(shift)                                                                           \
    {BYTES_32(0, shift), BYTES_32(32, shift), BYTES_32(64, shift), BYTES_32(96, shift)}

INLINE __m512i look_up_7_bits(const uint8_t *table, vint bytes) {
    return _mm512_permutex2var_epi8((__m512i)load(table), (__m512i)bytes,
                                    (__m512i)load(table + VECTOR));
}

// The two codes of each output that lie in one half of `words`, as bf16.
INLINE vint e4m3_pair(vint words, int half) {
    static const uint8_t LOW[] = BYTES_128(0), HIGH[] = BYTES_128(8);
    vint high = (vint)look_up_7_bits(HIGH, words) | (words & ~0x7F7F7F7F);
    vint order = lane_numbers() * 0x02020202 + 0x41014000 + half * 0x20202020;
    return (vint)_mm512_permutex2var_epi8(look_up_7_bits(LOW, words), (__m512i)order,
                                          (__m512i)high);
}

INLINE vint decode_bf16_pairs(int source, const uint8_t *codes, int vector, int step) {
    vint words = load(words_at(source, FORM_BF16, codes, vector, step));
    return source == NIB_ELEMENT_E4M3 ? e4m3_pair(words, step % 2) : words;
}

INLINE void bf16_pairs_unit(struct shape shape, int unit, const uint8_t *codes,
                            int64_t stream_bytes, const uint8_t *inputs, tile_sums sums) {
    (void)unit, (void)stream_bytes;
    // Two steps of E4M3 share their look-ups, which clang would repeat.
    int at_once = steps_per_word(shape.source, FORM_BF16);
    UNROLLED_FOR (turn, steps_per_unit(FORM_BF16) / at_once) {
        int step = turn * at_once;
        step_weights weights;
        UNROLLED_FOR (i, at_once)
            UNROLLED_FOR (v, PANEL_VECTORS)
                weights[i][v] = decode_bf16_pairs(shape.source, codes, v, step + i);
        UNROLLED_FOR (i, at_once) {
            UNROLLED_FOR (r, shape.rows) {
                vint words =
                    broadcast(inputs + input_offset(FORM_BF16, shape.rows, r, 4 * (step + i)));
                UNROLLED_FOR (v, PANEL_VECTORS)
                    sums[r][v] = dot_bf16(sums[r][v], weights[i][v], words);
            }
        }
    }
}

INLINE void bf16_pairs_widen_unit(int element, enum form form, bool is_last, const uint8_t *codes,
                                  const vint *shifts, vint *excess, uint8_t *widened) {
    (void)is_last, (void)shifts, (void)excess;
    unit_weights decoded;
    UNROLLED_FOR (step, steps_per_unit(form))
        UNROLLED_FOR (v, PANEL_VECTORS)
            decoded[step][v] = decode_bf16_pairs(element, codes, v, step);
    store_unit(form, decoded, widened);
}

#define TILE(name) bf16_pairs_##name
#define TILE_UNIT bf16_pairs_unit
#define TILE_WIDEN_UNIT bf16_pairs_widen_unit
#include "cpu/matmul/kernels/loop.h"

#define EACH_BF16_PAIRS_KERNEL(X)                                                                  \
    EACH_HEIGHT(X, bf16_pairs, NIB_ELEMENT_E4M3, FORM_BF16)                                        \
    EACH_HEIGHT(X, bf16_pairs, NIB_ELEMENT_BF16, FORM_BF16)                                        \
    EACH_HEIGHT(X, bf16_pairs, WIDENED, FORM_BF16)

EACH_BF16_PAIRS_KERNEL(DEFINE_KERNEL)
DEFINE_WIDEN(bf16_pairs, FORM_BF16)

#define BF16_PAIRS_ENTRIES EACH_BF16_PAIRS_KERNEL(LIST_KERNEL) LIST_WIDEN(bf16_pairs, FORM_BF16)

#endif
