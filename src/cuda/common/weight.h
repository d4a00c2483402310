// The packed form of a weight on a GPU.
//
// Inputs lie at positions along K, where each group is whole units of 16. A panel of 16 outputs
// times a unit is the A operand of one mma. Codes are stored in the order of its fragments, as
// codes.h describes, and a step is 4 units:
//
//     codes    [expert][panel][step]
//     headers  [expert][panel][header] of 16 scales, then 16 zeros, and then for each output the
//              bits of each sub-block's sub-scale and minimum
//
// A header serves `span` units. Rows g and g + 8 of the operand, which one lane holds, are the
// panel's outputs 2g and 2g + 1, so that the lane can store their sums as a pair.
#ifndef NIB_CUDA_COMMON_WEIGHT_H
#define NIB_CUDA_COMMON_WEIGHT_H

#include "cuda/common/codecs.h"
#include "cuda/common/gpu.h"

constexpr int PANEL = 16, STEP_UNITS = 4, STEP = STEP_UNITS * UNIT;

// What packing found out about an output.
struct alignas(8) output_note {
    float multiplier;  // its global scale, or NaN if it holds a NaN or is not filled
    int8_t f16_shift;  // the power of two that brings its values into the range of f16
    uint8_t fits_f16;  // whether its values, scales applied, are accurate in f16
    uint8_t folds_f16; // and whether they are after that shift
};

struct packed {
    int codec, bits;
    enum scale_type scale_type;
    bool has_zero_points, has_offsets;
    bool is_rounded; // from f32
    int scale_bytes, header_bytes;
    int64_t rows;
    int experts, columns, panels, steps;
    int headers, span, phase;             // unit u has header (phase + u) / span of its panel
    uint32_t span_reciprocal, span_shift; // that division as a product and a shift
    int lead;   // input k lies at position lead + k, unless it is reordered
    int orders; // 0 without act-order, 1 if experts share it, else one each
    bool reordered;
    uint32_t tables[2][2][4]; // of a table of floats: [f16, bf16][low bytes, high bytes]

    uint8_t *codes;
    uint8_t *header_data;
    output_note *notes; // [expert][panel][output]
    int32_t *input_at;  // [order][position]; -1 for padding
    int32_t *group_of;  // [order][header]: its column in the source's scales
};

// The handle, which is host memory.
struct gpu_weight {
    nib_weight common;
    packed arrays, f16_arrays; // which differ only if they are rounded
    int32_t *g_idx;            // [order][K], to check pieces against
};

static inline const packed &packed_of(const nib_weight *weight, nib_dtype rows = NIB_BF16) {
    const gpu_weight *handle = (const gpu_weight *)weight;
    return rows == NIB_F16 ? handle->f16_arrays : handle->arrays;
}

// Follows whatever writes a weight.
extern "C" void nib_cuda_settle_weights(queue &work);

ANYWHERE int positions_of(const packed &weight) { return weight.steps * STEP; }

ANYWHERE int64_t order_of(const packed &weight, int64_t expert) {
    return weight.orders > 1 ? expert : 0;
}

// -1 for padding.
INLINE int input_at(const packed &weight, int64_t expert, int position) {
    if (weight.reordered)
        return weight.input_at[order_of(weight, expert) * positions_of(weight) + position];
    int input = position - weight.lead;
    return input >= 0 && input < weight.columns ? input : -1;
}

INLINE int header_of(const packed &weight, int unit) {
    return (int)((uint64_t)(uint32_t)(weight.phase + unit) * weight.span_reciprocal >>
                 weight.span_shift);
}

// The units of its header's span that come before this one.
INLINE int unit_in_header(const packed &weight, int unit) {
    return weight.phase + unit - header_of(weight, unit) * weight.span;
}

ANYWHERE constexpr int step_bytes(int bits) { return PANEL * STEP * bits / 8; }

// Panels are counted through all experts.
INLINE uint8_t *codes_at(const packed &weight, int bits, int64_t panel, int step) {
    return weight.codes + (panel * weight.steps + step) * step_bytes(bits);
}

INLINE uint8_t *header_at(const packed &weight, int64_t panel, int header) {
    return weight.header_data + (panel * weight.headers + header) * weight.header_bytes;
}

// The first of the lane's two outputs in a panel.
INLINE int lane_output() { return lane_index() / 4 * 2; }

// A small float is decoded by moving its fields into a wider type, which leaves it too small by
// this power of two.
INLINE int deficit_of(int bits, nib_dtype dtype) {
    return (dtype == NIB_F16 ? 15 : 127) - (bits == 4 ? 1 : 7);
}

#endif
