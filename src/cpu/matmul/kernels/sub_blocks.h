// Reads the header of a block that has sub-blocks, which cpu/matmul/weight.h lays out.
#ifndef NIB_CPU_MATMUL_KERNELS_SUB_BLOCKS_H
#define NIB_CPU_MATMUL_KERNELS_SUB_BLOCKS_H

#include "cpu/matmul/kernels/decode.h"

// Entries may straddle two words.
INLINE vint read_entry(struct sub_blocks kind, const uint8_t *words, unsigned index) {
    enum { WORD_BYTES = PANEL_VECTORS * VECTOR };
    unsigned first = index * (unsigned)kind.entry_bits;
    int end = (int)(first % 32) + kind.entry_bits, below = 32 - kind.entry_bits;
    words += first / 32 * WORD_BYTES;
    vint top = end <= 32 ? shift_left(load(words), 32 - end)
                         : shift_right(load(words), end - 32) |
                               shift_left(load(words + WORD_BYTES), 64 - end);
    return kind.has_minimums ? shift_right(top, below) : top >> below;
}

INLINE struct grid read_whole_grid(struct sub_blocks kind, const uint8_t *header, int vector) {
    struct grid whole = {.scale = load_scale(SCALE_F16, header, vector)};
    if (kind.has_minimums) whole.offset = load_scale(SCALE_F16, header + 2 * PANEL, vector);
    return whole;
}

INLINE struct grid read_sub_block_grid(struct sub_blocks kind, struct grid whole,
                                       const uint8_t *header, int vector, int sub_block) {
    const uint8_t *words = header + (2 * PANEL << kind.has_minimums) + vector * VECTOR;
    unsigned first = (unsigned)sub_block << kind.has_minimums;
    return sub_block_grid(whole, read_entry(kind, words, first),
                          kind.has_minimums ? read_entry(kind, words, first + 1) : splat_int(0));
}

typedef struct header block_headers[DIVIDED_BLOCK_UNITS];

INLINE void read_block_as(int element, const uint8_t *restrict packed,
                          struct header *restrict headers) {
    const struct sub_blocks kind = sub_blocks_of(element);
    _Pragma("GCC unroll 1") for (int v = 0; v < PANEL_VECTORS; v++) {
        struct grid whole = read_whole_grid(kind, packed, v);
        UNROLLED_FOR (i, DIVIDED_BLOCK_UNITS / kind.units) {
            struct grid grid = read_sub_block_grid(kind, whole, packed, v, i);
            headers[i].scale[v] = grid.scale;
            if (kind.has_minimums)
                headers[i].centre[v] =
                    as_int(integer_value(true, splat_int(code_offset(element)), grid));
        }
    }
}

// Decodes the headers of all of a block's sub-blocks at once, which makes every shift a constant.
// Kernels call it between segments, when they hold nothing in registers.
__attribute__((noinline)) static void read_block(int element, const uint8_t *packed,
                                                 block_headers headers) {
    UNROLLED_FOR (known, ELEMENTS)
        if (comes_in_sub_blocks(known) && element == known) read_block_as(known, packed, headers);
}

// Whether a pass that began at `first` has yet to read this segment's block.
INLINE bool begins_block(const struct segment *segment, const struct segment *first) {
    return segment == first || segment->first_sub_block == 0;
}

#endif
