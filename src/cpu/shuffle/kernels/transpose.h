// Transposes a tile. Whole words move first, and then narrower entries trade places between them.
#ifndef NIB_CPU_SHUFFLE_KERNELS_TRANSPOSE_H
#define NIB_CPU_SHUFFLE_KERNELS_TRANSPOSE_H

#include "cpu/shuffle/jobs.h"
#include "cpu/tiers/lanes.h"

enum { MOST_FIELDS = 8 };

// In every lane, field j of word i becomes field i of word j.
INLINE void trade_fields(int bits, vint words[MOST_FIELDS]) {
    static const int32_t LOWER[] = {[1] = 0x0F0F0F0F, [2] = 0x00FF00FF, [4] = 0x0000FFFF};
    UNROLLED_FOR (round, __builtin_ctz(32 / bits)) {
        int apart = 1 << round, shift = apart * bits;
        vint lower = splat_int(LOWER[shift / 4]);
        UNROLLED_FOR (i, 32 / bits) {
            if (i & apart) continue;
            vint differing = (shift_right(words[i], shift) ^ words[i + apart]) & lower;
            words[i] ^= shift_left(differing, shift);
            words[i + apart] ^= differing;
        }
    }
}

// Which of a word's outputs lies in a field.
INLINE int output_in(bool is_awq, int field) { return is_awq ? field % 4 * 2 + field / 4 : field; }

INLINE void transpose_tile_as(enum transposing kind, struct tile_side to, struct tile_side from) {
    enum { SQUARES = TILE_WORDS / LANES }; // along a side
    int bits = entry_bits(kind), fields = 32 / bits;
    vint moved[TILE_WORDS][SQUARES][MOST_FIELDS];
    for (int field = 0; field < fields; field++)
        for (int down = 0; down < SQUARES; down++)
            for (int across = 0; across < SQUARES; across++) {
                int64_t first = down * LANES * fields + output_in(kind == TRANSPOSE_TO_AWQ, field);
                const uint8_t *row = from.data + first * from.row_bytes + across * VECTOR;
                vint words[LANES];
                UNROLLED_FOR (i, LANES) {
                    if (!across) look_ahead(&from.ahead, TILE_BYTES);
                    words[i] = load(row);
                    row += fields * from.row_bytes;
                }
                transpose(words);
                UNROLLED_FOR (i, LANES) moved[across * LANES + i][down][field] = words[i];
            }
    for (int word = 0; word < TILE_WORDS; word++, to.data += fields * to.row_bytes) {
        UNROLLED_FOR (down, SQUARES) {
            vint words[MOST_FIELDS];
            UNROLLED_FOR (i, fields) words[i] = moved[word][down][i];
            trade_fields(bits, words);
            UNROLLED_FOR (i, fields) {
                if (!down) look_ahead(&to.ahead, TILE_BYTES);
                int row = output_in(kind == TRANSPOSE_FROM_AWQ, i);
                store(to.data + row * to.row_bytes + down * VECTOR, words[i]);
            }
        }
    }
}

static void transpose_tile(enum transposing kind, const struct tile_side *to,
                           const struct tile_side *from) {
    UNROLLED_FOR (i, TRANSPOSE_TO_AWQ + 1) {
        if (kind == (enum transposing)i) transpose_tile_as((enum transposing)i, *to, *from);
    }
}

#endif
