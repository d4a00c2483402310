// Rows of floats, which a kernel takes as one run if they have no gaps.
#ifndef NIB_CPU_QUANTIZE_RUNS_H
#define NIB_CPU_QUANTIZE_RUNS_H

#include "cpu/tiers/tier.h"

struct runs {
    uint8_t *data;
    nib_dtype dtype;
    int64_t count, length, stride_bytes;
};

static inline bool has_gaps(struct runs runs) {
    return runs.count > 1 && runs.stride_bytes != runs.length * dtype_bytes(runs.dtype);
}

// Whether any plane has.
static inline bool has_row_gaps(const struct view *view) {
    FOR_EACH_ROLE (role) {
        const nib_plane *plane = strided_plane(&view->arrays, role);
        if (plane && plane->data && plane->row_bytes != view->sizes.planes[role].row_bytes)
            return true;
    }
    return false;
}

static inline struct runs matrix_runs(const nib_matrix *matrix, int64_t first_row, int64_t rows) {
    return (struct runs){matrix_at(matrix, first_row, 0), matrix->dtype, rows, matrix->columns,
                         matrix->stride * dtype_bytes(matrix->dtype)};
}

static inline struct runs plane_runs(const struct view *view, nib_plane_role role, nib_dtype dtype,
                                     int64_t expert, nib_range rows) {
    const nib_plane *plane = strided_plane(&view->arrays, role);
    return (struct runs){plane_row(plane, expert, rows.begin), dtype, rows.end - rows.begin,
                         view->sizes.planes[role].columns, plane->row_bytes};
}

static inline int32_t largest_in(const struct tier *tier, struct runs runs, bool finite_only) {
    if (!has_gaps(runs)) runs.length *= runs.count, runs.count = 1;
    int64_t largest = 0;
    for (int64_t i = 0; i < runs.count; i++)
        largest = larger(largest,
                         tier->quantize->largest_magnitude(runs.data + i * runs.stride_bytes,
                                                           runs.dtype, runs.length, finite_only));
    return (int32_t)largest;
}

static inline void convert_runs(const struct tier *tier, struct runs to, struct runs from) {
    if (!has_gaps(to) && !has_gaps(from)) to.length *= to.count, to.count = 1;
    for (int64_t i = 0; i < to.count; i++)
        tier->quantize->convert(to.data + i * to.stride_bytes, to.dtype,
                                from.data + i * from.stride_bytes, from.dtype, to.length);
}

#endif
