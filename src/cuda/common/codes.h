// Where the codes of a step of a panel lie, and how a lane loads its own.
//
// A lane has 16 pairs of codes, in as many words as a code has bits. Pair 4 u + r is register r of
// unit u's A fragment: output 2 (lane / 4) + r % 2, at inputs 2 (lane % 4) + 8 (r / 2) and the
// next. Its two codes have the same place in the two halves of a word, so one mask takes both. The
// pairs fill the words in order, and those that are left over run through the bits that are left
// over.
#ifndef NIB_CUDA_COMMON_CODES_H
#define NIB_CUDA_COMMON_CODES_H

#include "cuda/common/weight.h"

constexpr uint32_t BOTH_HALVES = 0x00010001;

ANYWHERE constexpr int pairs_per_word(int bits) { return 16 / bits; }
ANYWHERE constexpr int spare_bits(int bits) { return 16 % bits; }

// A step holds shares of 4 words for every lane, then one of 2 words, and then one of 1.
INLINE int word_in_step(int bits, int word, int lane = lane_index()) {
    int size = word < (bits & ~3) ? 4 : word < (bits & ~1) ? 2 : 1;
    return (word & -size) * WARP + lane * size + (word & (size - 1));
}

template <int BITS> struct step_codes {
    static constexpr int PAIRS = pairs_per_word(BITS), SPARE = spare_bits(BITS);
    uint32_t words[BITS];

    step_codes() = default;

    // `streams` is for global memory.
    DEVICE step_codes(const uint8_t *step, bool streams = false) {
        auto share = [&](int word) { return (const uint32_t *)step + word_in_step(BITS, word); };
        UNROLLED_FOR (i, BITS / 4) {
            const words4 *source = (const words4 *)share(4 * i);
            words4 loaded = streams ? load_streaming(source) : *source;
            UNROLLED_FOR (k, 4) words[4 * i + k] = loaded.word[k];
        }
        if constexpr ((BITS & 2) != 0) {
            uint64_t loaded = *(const uint64_t *)share(BITS & ~3);
            UNROLLED_FOR (k, 2) words[(BITS & ~3) + k] = (uint32_t)(loaded >> 32 * k);
        }
        if constexpr ((BITS & 1) != 0) words[BITS - 1] = *share(BITS - 1);
    }

    // Of a pair that is not left over.
    DEVICE uint32_t word_of(int pair) const { return words[pair / PAIRS]; }
    static DEVICE int shift_of(int pair) { return pair % PAIRS * BITS; }

    // `others`, with the pair's codes in the low bits of its halves.
    DEVICE uint32_t set_into(uint32_t others, int pair) const {
        auto mask = [](int bits) { return ((1u << bits) - 1) * BOTH_HALVES; };
        if constexpr (SPARE != 0) {
            if (pair >= PAIRS * BITS) {
                UNROLLED_FOR (bit, BITS) {
                    int spare = (pair - PAIRS * BITS) * BITS + bit, skipped = spare % SPARE;
                    if (bit && skipped) continue;
                    others =
                        mask_and_set(words[spare / SPARE] >> (16 - SPARE + skipped - bit),
                                     mask(min_int(SPARE - skipped, BITS - bit)) << bit, others);
                }
                return others;
            }
        }
        return mask_and_set(word_of(pair) >> shift_of(pair), mask(BITS), others);
    }
};

// The codes of an element that looks_up() choose bytes of a table, four at a time, so each half of
// a word holds two whole pairs. This is the nibble that holds a half of register r.
ANYWHERE constexpr int codebook_nibble(int r, int half) { return r / 2 * 4 + half * 2 + r % 2; }

// They are stored with their top two bits swapped; see look_up().
ANYWHERE constexpr uint32_t swap_top_bits(uint32_t code) {
    return (code & 3) | (code & 4) << 1 | (code & 8) >> 1;
}

// Of iq4's table: the bytes for the stored codes from `first`, as look_up() wants them.
ANYWHERE constexpr uint32_t iq4_word(int first) {
    constexpr uint8_t BYTES[] = {IQ4_BYTES};
    uint32_t word = 0;
    for (int i = 0; i < 4; i++) word |= (uint32_t)BYTES[swap_top_bits(first + i)] << 8 * i;
    return first == 4 ? ~word : word;
}

// The bytes of the four codes in a half of a word. A permutation chooses among 8 bytes, and a
// code's top bit makes it repeat the sign of the byte instead. Codes 8 apart have bytes of one
// sign, so the half of the table that is not wanted gives a known mask, which the other half is
// stored under.
INLINE uint32_t look_up(uint32_t word, int half) {
    constexpr uint32_t TABLE[] = {iq4_word(0), iq4_word(4), iq4_word(8), iq4_word(12)};
    return permute_bytes(TABLE[0], TABLE[1], word >> 16 * half) ^
           permute_bytes(TABLE[2], TABLE[3], (word ^ 0x88888888) >> 16 * half);
}

// The same for any 16 bytes, with codes as they are.
INLINE uint32_t look_up_in(const uint32_t table[4], uint32_t word, int half) {
    uint32_t eighths = (word & 0x77777777) >> 16 * half,
             sides = (word >> 1 & 0x44444444) | 0x32103210;
    return permute_bytes(permute_bytes(table[0], table[1], eighths),
                         permute_bytes(table[2], table[3], eighths), sides >> 16 * half);
}

#endif
