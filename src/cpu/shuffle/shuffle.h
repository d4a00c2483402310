// Reorders the bits of an index in registers, with the shuffles that every 128-bit CPU has.
//
// A nibble's position in a vector is five bits. A shuffle holds 2^slots vectors, and each further
// bit of the index that it works on picks between them, from a slot. A step trades a slot's bit
// with the position's:
//
//   1a, 2a, 4a, 8a  interleave units of so many bytes from the vectors that differ in slot a. The
//                   slot's bit enters at that unit, those above move up, and the top one comes out.
//   na              exchanges the slot's bit with the one that picks a nibble.
#ifndef NIB_CPU_SHUFFLE_SHUFFLE_H
#define NIB_CPU_SHUFFLE_SHUFFLE_H

#include <stdint.h>

enum {
    POSITION_BITS = 5,
    MOST_SLOTS = 4,
    STEP_LETTERS = 3,
    GATHERED_ROWS = 64, // the outputs that act-order moves at a time
    MOST_BLOCK_BYTES = 8 << 10,
    MOST_ROUNDS = MOST_BLOCK_BYTES / 16 / 4,
};

// Where a block's vectors lie: a round's offset, plus that of the vector within the round. A tier
// with wider vectors does several rounds at once.
struct offsets {
    int64_t vectors[1 << MOST_SLOTS], rounds[MOST_ROUNDS];
};

// One side of a block, and the cache lines to fetch for a later one while it is moved.
struct stream {
    uint8_t *data;
    const struct offsets *offsets;
    const uint8_t *ahead;
    const int64_t *lines; // from `ahead`
    int lines_per_round;
};

struct shuffle {
    const char *steps;
    int slots;
    void (*run)(const struct stream *from, const struct stream *to, int rounds);
};

// The bit of the position at which a step's slot enters.
static inline int step_level(const char *step) {
    return step[0] == 'n' ? 0 : 1 + __builtin_ctz((unsigned)(step[0] - '0'));
}

static inline int step_slot(const char *step) { return step[1] - 'a'; }

#endif
