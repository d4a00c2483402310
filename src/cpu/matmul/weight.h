// The packed form of a weight.
//
// Outputs lie across vector lanes, in panels two vectors wide. A panel runs along K:
//
//     | scales | zeros | codes of one group ...  | scales | zeros | codes of the next ... |
//
// With sub-blocks, a block's scales and zeros are followed by this for each of them:
//
//     | sub-scales | minimums | codes of the sub-block ... |
//
// Codes come in units of 16 inputs, and a group is padded to whole units. Within a unit, each
// 32-bit word of the source rows becomes two vectors, so packing is mostly a transposition.
#ifndef NIB_CPU_MATMUL_WEIGHT_H
#define NIB_CPU_MATMUL_WEIGHT_H

#include "runtime/backend.h"

// A run of units under one scale, whose products are summed before any rounding. Where a tier
// has joined two blocks, each with its scale, the fields are those of the first.
struct segment {
    uint32_t codes, header; // byte offsets in the panel; a group's segments share a header
    uint32_t first_unit;
    uint32_t group; // its column in the source's sub-scales, or else its scales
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
enum { SUB_HEADER_ENTRIES = 2 }; // of a byte, per output and sub-block

struct cpu_weight {
    nib_weight common;
    const struct tier *tier;
    int64_t scale_bytes, zero_bytes; // per output and block
    int64_t panels, panel_bytes;     // panels per expert
    int64_t most_units, most_segments, layout_count;
    struct layout *layouts; // PRECISIONS at a time, which differ only in their segments
    float *multipliers; // by output: its global scale, or NaN if it holds a NaN or is not filled
    float *margins;     // by expert and input; see cpu/matmul/margins.h
    bool *has_weak_columns; // by expert: whether a margin is negative
    uint8_t *data;
    float least; // no magnitude above zero is less, among codes that meet FORM_BF16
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

static inline uint8_t *panel_of(const struct cpu_weight *weight, int64_t expert, int64_t panel) {
    return weight->data + (expert * weight->panels + panel) * weight->panel_bytes;
}

// Given `plan->common`, sets the sizes of the panels and the weight's bytes.
nib_status nib_cpu_plan_panels(nib_context *context, const struct view *source,
                               struct cpu_weight *plan);

#endif
