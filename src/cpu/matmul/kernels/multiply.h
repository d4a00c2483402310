// The parts of the product loop that are the same for every tile. The loop is in loop.h.
#ifndef NIB_CPU_MATMUL_KERNELS_MULTIPLY_H
#define NIB_CPU_MATMUL_KERNELS_MULTIPLY_H

#include "cpu/matmul/kernels/unit.h"
#include "cpu/matmul/kernels/widen.h"

// Covers a unit and its share of a header. Several tiles share the work for a widened unit.
INLINE void prefetch_unit(struct shape shape, const uint8_t *ahead, int64_t stream_bytes) {
    int lines = (int)source_unit_bytes(shape.source, shape.form) / CACHE_LINE + 1;
    if (shape.source == WIDENED) {
        // Three tiles must cover the widest panels of 6-bit codes.
        bool may_have_6_bits = shape.has_sub_blocks && shape.form == FORM_BYTES && LANES == 16;
        lines = steps_per_unit(shape.form) / 2 + may_have_6_bits;
    }
    UNROLLED_FOR (s, shape.streams) {
        UNROLLED_FOR (line, lines) {
            if (shape.source == WIDENED)
                __builtin_prefetch(ahead + line * CACHE_LINE, 0, 2);
            else
                __builtin_prefetch(ahead + s * stream_bytes + line * CACHE_LINE);
        }
    }
}

// Only a tall tile reads its activations faster than the hardware foresees: one of floats, or one
// whose weights stream from the second-level cache too.
INLINE void prefetch_inputs(struct shape shape, const uint8_t *inputs) {
    enum { AHEAD = 1024 };
    bool is_tall = is_float_form(shape.form) ? shape.rows >= 6 : LANES == 16 && shape.rows >= 4;
    int lines = is_tall ? (int)divide_up(shape.rows * unit_bytes(shape.form), CACHE_LINE) : 0;
    UNROLLED_FOR (line, lines) __builtin_prefetch(inputs + AHEAD + line * CACHE_LINE);
}

// What stays the same along K.
struct invariants {
    struct header_type type;
    const uint8_t *panel;
    int64_t stream_bytes, prefetch_pace, sub_block_units;
};

// Where the source settles one, it is a constant.
INLINE struct invariants invariants_of(struct shape shape, const struct tile_job *job) {
    struct invariants fixed = {header_type_of(shape.source, shape.form, job->weight), job->panel,
                               job->stream_bytes, job->prefetch_pace, job->weight->sub_block_units};
    if (shape.has_sub_blocks && shape.source != WIDENED) {
        struct sub_blocks kind = sub_blocks_of(shape.source);
        fixed.type.zero = kind.has_minimums ? NIB_ZERO_OFFSET : NIB_ZERO_NONE;
        fixed.sub_block_units = kind.units;
    }
    return fixed;
}

// How far a kernel has come.
struct cursor {
    const struct segment *segment;
    const uint8_t *codes, *inputs, *prefetch;
    uint8_t *widened;
};

// How many units go into each exact sum of the segment in hand.
INLINE int64_t summed_units(struct shape shape, struct invariants fixed, struct cursor at) {
    return shape.has_sub_blocks ? fixed.sub_block_units : units_in(at.segment);
}

// Whether the totals fit in registers beside the sums.
INLINE bool holds_totals(struct shape shape) {
    int totals = shape.rows * shape.streams * PANEL_VECTORS;
    return totals * (digits_of(shape.form) + 1) <= SUM_REGISTERS;
}

// Whether a segment or sub-block of `units` takes the code that is unrolled for `length`, which is
// 2 or 1. A tile that fills the registers would spend a tenth of a short segment on its loop.
INLINE bool unrolls(struct shape shape, nib_zero_kind zero, int64_t units, int length) {
    if (shape.has_sub_blocks) return shape.source == WIDENED && (length == 1 || units == 2);
    return shape.source == WIDENED && !holds_totals(shape) && zero == NIB_ZERO_NONE &&
           !is_float_form(shape.form) && !(shape.folded && length == 1) && units == length;
}

// Keeps an array that would not fit in registers out of them, where it would displace the sums.
INLINE vfloat *in_memory(vfloat *array) {
    __asm__("" : "+r"(array));
    return array;
}

#endif
