// The format table, and a quantized weight as the back ends see it once it has been checked.
#ifndef NIB_FORMAT_FORMAT_H
#define NIB_FORMAT_FORMAT_H

#include "format/anywhere.h"

#include <nibblas/nibblas.h>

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

// Returns NULL, or what is wrong with the name.
const char *nib_format_parse(const char *name, nib_format *format);

// How a scale is stored. The float types have the values of nib_dtype.
enum scale_type { SCALE_F32, SCALE_F16, SCALE_BF16, SCALE_E8M0, SCALE_E4M3, SCALE_NONE };

ANYWHERE int dtype_bytes(nib_dtype dtype) { return dtype == NIB_F32 ? 4 : 2; }

ANYWHERE bool is_integer(nib_element element) {
    return element == NIB_ELEMENT_INT4 || element == NIB_ELEMENT_INT8;
}

// For the formats that are plain 16-bit floats.
ANYWHERE nib_dtype element_dtype(nib_element element) {
    return element == NIB_ELEMENT_F16 ? NIB_F16 : NIB_BF16;
}

struct view {
    nib_quantized arrays; // with every default filled in
    nib_format format;
    nib_plane_sizes sizes;
    enum scale_type scale_type;
    // How far into its block the view begins; or into its byte, if blocks are not runs along K.
    int64_t row_phase, column_phase;
};

ANYWHERE uint8_t *plane_row(const nib_plane *plane, int64_t expert, int64_t row) {
    return (uint8_t *)plane->data + expert * plane->expert_bytes + row * plane->row_bytes;
}

// The row of `scales` and `zeros` that serves an output.
ANYWHERE int64_t scale_row(const struct view *view, int64_t row) {
    int64_t block_rows = view->format.block_rows;
    return block_rows == 1 ? row : block_rows ? (view->row_phase + row) / block_rows : 0;
}

// The column of `scales` and `zeros` that serves an input, without a g_idx.
ANYWHERE int64_t scale_column(const struct view *view, int64_t column) {
    int64_t block_columns = view->format.block_columns;
    return block_columns ? (view->column_phase + column) / block_columns : 0;
}

// 1 if the view's first code is a high nibble.
ANYWHERE int first_nibble(const struct view *view) {
    return view->format.bits == 4 && view->column_phase % 2;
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
