// What a back end is told when it moves entries from one tiling to another.
#ifndef NIB_RUNTIME_PERMUTATION_H
#define NIB_RUNTIME_PERMUTATION_H

#include "format/tiling.h"
#include "runtime/numbers.h"

static inline struct side compact_side(struct tiling tiling, int bits, struct place size,
                                       void *data) {
    struct side side = {tiling, bits, size, 0, 0, (uint8_t *)data, 0};
    side.line_bytes = divide_up(line_bits_in(&side, size), 8);
    side.expert_bytes = lines_in(&side, size) * side.line_bytes;
    return side;
}

// Some rows, from the start of a tile, as far as the side has them.
static inline struct side rows_of_side(struct side side, int64_t first, int64_t count) {
    if (first < side.size.row) side.data += offset_of(&side, (struct place){first, 0}) / 8;
    side.size.row = larger(smaller(side.size.row - first, count), 0);
    return side;
}

// Gives every entry of `to` the value at the same place in `from`, or `fill` where that has none.
// One side's entries may be 4 bits wide and the other's 8.
struct permutation {
    struct side from, to;
    int64_t experts;
    uint8_t fill;
};

static inline struct permutation reversed(struct permutation permutation) {
    return (struct permutation){permutation.to, permutation.from, permutation.experts, 0};
}

static inline struct permutation expert_of(struct permutation permutation, int64_t expert) {
    permutation.from.data += expert * permutation.from.expert_bytes;
    permutation.to.data += expert * permutation.to.expert_bytes;
    permutation.experts = 1;
    return permutation;
}

// Where a quantizer's planes go. One whose `to.data` is NULL stays plain.
struct arrangement {
    struct permutation codes, scales;
};

#endif
