// The packed form of a weight.
//
// Outputs lie across vector lanes, in panels two vectors wide. A panel runs along K:
//
//     | scales | zeros | codes of one group ...  | scales | zeros | codes of the next ... |
//
// Codes come in units of 16 inputs, and a group is padded to whole units. Within a unit, each
// 32-bit word of the source rows becomes two vectors, so packing is mostly a transposition.
#ifndef NIB_CPU_WEIGHT_H
#define NIB_CPU_WEIGHT_H

#include "runtime/backend.h"

// A run of units under one scale, whose products are summed before any rounding. Twins have a
// scale for each unit, and the fields are those of the first.
struct segment {
    uint32_t codes, header; // byte offsets in the panel; a group's segments share a header
    uint32_t first_unit;
    uint32_t group; // its column in the source's scales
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

static inline const struct layout *layout_of(const nib_weight *weight, int64_t expert,
                                             nib_precision precision) {
    return &weight->layouts[(weight->layout_count > 1 ? expert : 0) * PRECISIONS + precision];
}

// Whether each block is one unit under an E4M3 scale, as kernels/twins.h needs.
static inline bool suits_twins(const nib_weight *weight) {
    return weight->format.element == NIB_ELEMENT_E2M1 && weight->scale_type == SCALE_E4M3 &&
           weight->format.block_columns == UNIT;
}

static inline int64_t units_in(const struct segment *segment) {
    return segment[1].first_unit - segment->first_unit;
}

static inline uint8_t *panel_of(const nib_weight *weight, int64_t expert, int64_t panel) {
    return weight->data + (expert * weight->panels + panel) * weight->panel_bytes;
}

nib_status nib_cpu_plan_weight(nib_context *context, const struct view *source, nib_weight *plan);
nib_status nib_cpu_build_weight(nib_context *context, const struct view *source,
                                const nib_weight *plan, nib_weight **built);
bool nib_cpu_has_same_groups(const nib_weight *weight, int64_t expert, const int32_t *g_idx);

#endif
