// The packed form of a weight.
//
// Outputs lie across vector lanes, in panels two vectors wide. A panel runs along K:
//
//     | scales | zeros | codes of one group ...  | scales | zeros | codes of the next ... |
//
// With sub-blocks, a group is a whole block. Its scales and zeros are followed by a string of bits
// for each output, in 32-bit words, which holds each sub-block's sub-scale and then any minimum.
//
// Codes come in units of 16 inputs, and a group is padded to whole units and sub-blocks. Within a
// unit, each 32-bit word of the source rows becomes two vectors, so packing is mostly a
// transposition. Any high bits end the unit.
#ifndef NIB_CPU_MATMUL_WEIGHT_H
#define NIB_CPU_MATMUL_WEIGHT_H

#include "runtime/backend.h"
#include "runtime/numbers.h"

// A run of units whose activations share a scale. Unless it has sub-blocks, its products are summed
// before any rounding. Where a tier has joined two blocks, the fields are those of the first.
struct segment {
    uint32_t codes, header; // byte offsets in the panel; a group's segments share a header
    uint32_t first_unit;
    uint32_t group;           // its column in the source's scales
    uint32_t first_sub_block; // among those in its header
};

// Where the inputs lie along a panel. Experts share one, unless each has its own act-order.
struct layout {
    struct segment *segments; // and one more, where the last one ends
    int64_t segment_count, units;
    int64_t longest; // segment, in units
    uint32_t *segment_of_unit;
    // Both are NULL if input k simply lies at position lead + k.
    int32_t *input_at; // by position; K for padding
    int32_t *position_of;
    int64_t lead;
};

enum { PRECISIONS = NIB_FAST + 1, MOST_SEGMENT_UNITS = 8 };
enum { DIVIDED_BLOCK_UNITS = 16, MOST_SUB_BLOCK_UNITS = 2 };

// The sub-blocks that an element's kernels are compiled for. Without minimums, their sub-scales are
// signed. A format whose descriptor says otherwise is refused.
struct sub_blocks {
    int units, entry_bits;
    bool has_minimums;
};

FOLDABLE struct sub_blocks sub_blocks_of(int element) {
    switch (element) {
    case NIB_ELEMENT_INT2: return (struct sub_blocks){1, 4, true};
    case NIB_ELEMENT_INT3: return (struct sub_blocks){1, 6, false};
    case NIB_ELEMENT_INT6: return (struct sub_blocks){1, 8, false};
    case NIB_ELEMENT_IQ4: return (struct sub_blocks){2, 6, false};
    default: return (struct sub_blocks){2, 6, true};
    }
}

// The words of sub-scales and minimums in a block's header, for each output.
static inline int64_t entry_words(struct sub_blocks kind) {
    return divide_up(DIVIDED_BLOCK_UNITS / kind.units * kind.entry_bits << kind.has_minimums, 32);
}

struct cpu_weight {
    nib_weight common;
    const struct tier *tier;
    int64_t scale_bytes, zero_bytes; // per output and block
    int64_t sub_block_units;         // 0 without sub-blocks
    int64_t panels, panel_bytes;     // panels per expert
    int64_t most_units, most_segments, layout_count;
    struct layout *layouts; // PRECISIONS at a time, which differ only in their segments
    float *multipliers; // by output: its global scale, or NaN if it holds a NaN or is not filled
    float *margins;     // by expert and input; see cpu/matmul/margins.h
    bool *has_weak_columns; // by expert: whether a margin is negative
    uint8_t *data;
    int byte_limit; // the largest 8-bit activation
    float least;    // no magnitude above zero is less, among codes that meet FORM_BF16
};

// As strchr does, it gives back no less access than the caller had.
static inline struct cpu_weight *cpu_weight_of(const nib_weight *weight) {
    return (struct cpu_weight *)weight;
}

static inline const struct layout *layout_of(const struct cpu_weight *weight, int64_t expert,
                                             nib_precision precision) {
    return &weight->layouts[(weight->layout_count > 1 ? expert : 0) * PRECISIONS + precision];
}

static inline int64_t units_in(const struct segment *segment) {
    return segment[1].first_unit - segment->first_unit;
}

// Of a weight with act-order.
static inline int32_t group_of_input(const struct layout *layout, int64_t input) {
    int64_t position = layout->position_of ? layout->position_of[input] : input;
    return (int32_t)layout->segments[layout->segment_of_unit[position / UNIT]].group;
}

// Of a weight with sub-blocks: how many whole ones some units hold.
static inline int64_t sub_blocks_in(const struct cpu_weight *weight, int64_t units) {
    return weight->sub_block_units == 1 ? units : units / MOST_SUB_BLOCK_UNITS;
}

static inline uint8_t *panel_of(const struct cpu_weight *weight, int64_t expert, int64_t panel) {
    return weight->data + (expert * weight->panels + panel) * weight->panel_bytes;
}

// Given `plan->common`, sets the sizes of the panels and the weight's bytes.
nib_status nib_cpu_plan_panels(nib_context *context, const struct view *source,
                               struct cpu_weight *plan);

#endif
