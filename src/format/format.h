// What follows from a format, and a quantized weight as the back ends see it once it is checked.
#ifndef NIB_FORMAT_FORMAT_H
#define NIB_FORMAT_FORMAT_H

#include "format/descriptors.h"

enum {
    FORMAT_NAME_BYTES = 32, // holds the longest name
    UNIT = 16,              // every block is a whole number of these along K
    MOST_COLUMNS = 1 << 24,
    MOST_ROWS = INT32_MAX,
    MOST_EXPERTS = 1 << 20,
};

// Keeps the reciprocal of every NVFP4 block's whole scale finite.
#define LEAST_GLOBAL_SCALE 0x1p-120f

#define F16_LARGEST 65504.0f
#define BF16_LARGEST 0x1.FEp127f

// If the name is no format's, this returns false and leaves a message in `problem`.
bool nib_format_parse(const char *name, nib_format *format, enum rule_kind *rule, char *problem,
                      size_t problem_bytes);

#define FOR_EACH_ROLE(role)                                                                        \
    for (nib_plane_role role = NIB_PLANE_CODES; role < NIB_PLANE_ROLES;                            \
         role = (nib_plane_role)(role + 1))

FOLDABLE bool has_plane(const nib_format *format, nib_plane_role role) {
    return format->planes[role].entry != NIB_ENTRY_NONE;
}

// Whether the format has this plane, with an entry for each block or sub-block.
FOLDABLE bool is_block_plane(const nib_format *format, nib_plane_role role) {
    return has_plane(format, role) && format->planes[role].block_columns != 1 &&
           role != NIB_PLANE_GLOBAL_SCALE;
}

FOLDABLE bool has_sub_blocks(const nib_format *format) {
    return has_plane(format, NIB_PLANE_SUB_SCALES);
}

// A group is the inputs of an output that share one grid: a sub-block, or else a block. It is a
// whole row if this is 0.
FOLDABLE int64_t group_columns(const nib_format *format) {
    return format->planes[has_sub_blocks(format) ? NIB_PLANE_SUB_SCALES : NIB_PLANE_SCALES]
        .block_columns;
}

FOLDABLE int groups_per_block(const nib_format *format) {
    return has_sub_blocks(format) ? (int)format->block_columns / (int)group_columns(format) : 1;
}

// The range of a plane of small integers.
FOLDABLE int least_entry(const nib_format *format, nib_plane_role role) {
    nib_plane_format plane = format->planes[role];
    return plane.entry == NIB_ENTRY_SIGNED ? -(1 << (plane.bits - 1)) : 0;
}

FOLDABLE int largest_entry(const nib_format *format, nib_plane_role role) {
    return least_entry(format, role) + (1 << format->planes[role].bits) - 1;
}

// The zero point of a symmetric integer format.
FOLDABLE uint8_t middle_code(const nib_format *format) {
    return (uint8_t)(1 << (format->bits - 1));
}

// The ends of the levels that GGUF's formats are quantized to: what codes stand for, before any
// scale. q8_0 leaves out -128, which a kernel that negates bytes would get wrong.
FOLDABLE int highest_level(const nib_format *format) {
    if (format->element == NIB_ELEMENT_IQ4) return 113;
    return (1 << (format->zero ? format->bits : format->bits - 1)) - 1;
}

FOLDABLE int lowest_level(const nib_format *format) {
    if (format->element == NIB_ELEMENT_IQ4 || format->bits == 8) return -127;
    return format->zero ? 0 : -middle_code(format);
}

// The largest magnitude that a format is sure to hold with f16 scales.
FOLDABLE float f16_reach(const nib_format *format) {
    if (has_table(format->element)) return F16_LARGEST;
    if (format->zero == NIB_ZERO_OFFSET)
        return F16_LARGEST *
               (float)(has_sub_blocks(format) ? largest_entry(format, NIB_PLANE_MINIMUMS) : 1);
    int steps = format->element == NIB_ELEMENT_E4M3  ? 448
                : format->element == NIB_ELEMENT_IQ4 ? highest_level(format)
                                                     : middle_code(format) - 1;
    if (has_sub_blocks(format)) steps *= largest_entry(format, NIB_PLANE_SUB_SCALES);
    return F16_LARGEST * (float)steps;
}

// Whether it is of the int and uint families, with 2, 3, 5 or 6 bits.
FOLDABLE bool is_odd_integer(const nib_format *format) {
    return format->scale == NIB_SCALE_FLOAT && format->bits % 4;
}

// Act-order comes from GPTQ, whose formats are integers with scales of any float type.
FOLDABLE bool takes_act_order(const nib_format *format) {
    return is_integer(format->element) && format->scale == NIB_SCALE_FLOAT;
}

// The safetensors conventions and the layouts know no sub-blocks or tables, and choose the dtype of
// float scales themselves.
FOLDABLE bool has_plain_planes(const nib_format *format) {
    return format->scale != NIB_SCALE_F16 && !has_sub_blocks(format) && !has_table(format->element);
}

// Whether some scale depends on a whole expert.
FOLDABLE bool is_scaled_whole(const nib_format *format) {
    return format->has_global_scale || (format->scale && !format->block_rows);
}

// How a scale is stored. The float types have the values of nib_dtype.
enum scale_type { SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0, SCALE_E4M3, SCALE_NONE };

ANYWHERE int dtype_bytes(nib_dtype dtype) { return dtype == NIB_F32 ? 4 : 2; }

struct view {
    nib_quantized arrays; // with every default filled in
    nib_format format;
    nib_plane_sizes sizes;
    enum rule_kind rule;
    enum scale_type scale_type;
    // How far into its block the view begins; or into its byte, if blocks are not runs along K.
    int64_t row_phase, column_phase;
};

// The magnitude past which a view's floats would overflow, or infinity if no weight can pass it.
float nib_reach_of(const struct view *view, nib_dtype source);

// NULL for the global scale, which has no strides.
ANYWHERE const nib_plane *strided_plane(const nib_quantized *arrays, nib_plane_role role) {
    switch (role) {
    case NIB_PLANE_CODES: return &arrays->codes;
    case NIB_PLANE_SCALES: return &arrays->scales;
    case NIB_PLANE_ZEROS: return &arrays->zeros;
    case NIB_PLANE_SUB_SCALES: return &arrays->sub_scales;
    case NIB_PLANE_MINIMUMS: return &arrays->minimums;
    case NIB_PLANE_HIGH_BITS: return &arrays->high_bits;
    default: return NULL;
    }
}

ANYWHERE int entry_bytes(const struct view *view, nib_plane_role role) {
    return view->sizes.planes[role].entry_bits / 8;
}

ANYWHERE uint8_t *plane_row(const nib_plane *plane, int64_t expert, int64_t row) {
    return (uint8_t *)plane->data + expert * plane->expert_bytes + row * plane->row_bytes;
}

// The row of `scales` and `zeros` that serves an output.
ANYWHERE int64_t scale_row(const struct view *view, int64_t row) {
    int64_t block_rows = view->format.block_rows;
    return block_rows == 1 ? row : block_rows ? (view->row_phase + row) / block_rows : 0;
}

// Whether an output is the view's first to use its row of `scales`.
ANYWHERE bool begins_scale_row(const struct view *view, int64_t row) {
    return row == 0 || scale_row(view, row) != scale_row(view, row - 1);
}

// The column of `scales` and `zeros` that serves an input, without a g_idx.
ANYWHERE int64_t scale_column(const struct view *view, int64_t column) {
    int64_t block_columns = view->format.block_columns;
    return block_columns ? (view->column_phase + column) / block_columns : 0;
}

// The sub-blocks of the view's first block that lie before it.
ANYWHERE int skipped_sub_blocks(const struct view *view) {
    return has_sub_blocks(&view->format)
               ? (int)view->column_phase / (int)group_columns(&view->format)
               : 0;
}

// The codes or high bits in the first byte of their plane that lie before the view.
ANYWHERE int skipped_entries(const struct view *view, nib_plane_role role) {
    int bits = view->sizes.planes[role].entry_bits;
    return ((int)view->column_phase * bits & 7) / bits;
}

ANYWHERE int skipped_codes(const struct view *view) {
    return skipped_entries(view, NIB_PLANE_CODES);
}

ANYWHERE int64_t group_count(const struct view *view) {
    return has_sub_blocks(&view->format) ? view->sizes.planes[NIB_PLANE_SUB_SCALES].columns
                                         : view->sizes.scale_columns;
}

ANYWHERE const int32_t *expert_g_idx(const struct view *view, int64_t expert) {
    return view->arrays.g_idx ? view->arrays.g_idx + expert * view->arrays.g_idx_stride : NULL;
}

// How many act-orders the view has: experts share one, unless g_idx has a stride.
ANYWHERE int64_t order_count(const struct view *view) {
    return view->arrays.g_idx && view->arrays.g_idx_stride ? view->arrays.experts : 1;
}

ANYWHERE float global_scale(const struct view *view, int64_t expert) {
    return view->arrays.global_scale ? view->arrays.global_scale[expert] : 1;
}

// For a checked matrix, whose stride is filled in.
ANYWHERE uint8_t *matrix_at(const nib_matrix *matrix, int64_t row, int64_t column) {
    return (uint8_t *)matrix->data + (row * matrix->stride + column) * dtype_bytes(matrix->dtype);
}

#endif
