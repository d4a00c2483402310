#include "cpu/quantize/parts.h"

#include "cpu/quantize/runs.h"

enum { CALL_COLUMNS = 32 }; // a kernel spends as long on starting and ending as on so many

// Whether quantize_along() takes it.
static bool goes_along_rows(const struct quantize_job *job) {
    const struct view *target = job->target;
    if (target->format.block_rows != 1) return target->rule == RULE_FP8;
    return (target->rule == RULE_FP8 || target->rule == RULE_INTEGER) &&
           !target->format.block_columns && target->format.bits % 4 == 0 &&
           job->rounding != NIB_ROUNDING_SEARCH;
}

struct cuts nib_plan_cuts(const struct quantize_job *job, int64_t lanes, int workers) {
    const nib_format *format = &job->target->format;
    const nib_quantized *arrays = &job->target->arrays;
    int64_t rows = arrays->rows, columns = arrays->columns, width = format->block_columns;
    struct cuts cuts = {.bands = divide_up(rows, lanes), .first_alone = rows};
    int64_t alone = 0, rest = 0; // the costs of a row and of its band, in a band's columns
    if (format->block_rows == 1 && width && columns >= 2 * width) {
        cuts.piece_columns = divide_up(columns / width, lanes) * width;
        cuts.pieces = columns / cuts.piece_columns;
        cuts.alone_columns = cuts.pieces * cuts.piece_columns;
        alone = cuts.piece_columns + CALL_COLUMNS, rest = columns - cuts.alone_columns;
    } else if (!format->scale || goes_along_rows(job)) {
        cuts.alone_columns = columns;
        alone = columns / lanes + CALL_COLUMNS / 2;
    } else {
        return cuts;
    }
    if (rows % lanes * alone + rest < columns) cuts.first_alone = rows / lanes * lanes;
    int64_t turns = divide_up(arrays->experts * cuts.bands, workers);
    if (divide_up(arrays->experts * (rows * alone + cuts.bands * rest), workers) < turns * columns)
        cuts.first_alone = 0;
    return cuts;
}

static int64_t bytes_of(const struct view *view, nib_plane_role role, int64_t columns) {
    int64_t entries = divide_up(columns, view->format.planes[role].block_columns);
    return divide_up(entries * view->sizes.planes[role].entry_bits, 8);
}

// Strides stay as they are.
static void resize(struct part *part, int64_t rows, int64_t columns) {
    struct view *view = &part->view;
    view->arrays.rows = rows;
    part->weights.rows = view->arrays.experts * rows;
    view->arrays.columns = part->weights.columns = columns;
    FOR_EACH_ROLE (role) {
        if (!has_plane(&view->format, role) || role == NIB_PLANE_GLOBAL_SCALE) continue;
        nib_plane_extent *extent = &view->sizes.planes[role];
        extent->rows = rows;
        extent->columns = divide_up(columns, view->format.planes[role].block_columns);
        extent->row_bytes = bytes_of(view, role, columns);
    }
    view->sizes.code_row_bytes = view->sizes.planes[NIB_PLANE_CODES].row_bytes;
    view->sizes.scale_rows = rows;
    view->sizes.scale_columns = view->sizes.planes[NIB_PLANE_SCALES].columns;
}

static void close_gaps(struct part *part) {
    part->weights.stride = part->weights.columns;
    FOR_EACH_ROLE (role) {
        nib_plane *plane = (nib_plane *)strided_plane(&part->view.arrays, role);
        if (plane) plane->row_bytes = part->view.sizes.planes[role].row_bytes;
    }
}

void nib_reshape_for_bands(int64_t lanes, struct part *whole) {
    enum { BAND_BYTES = 16 << 10, LEAST_COLUMNS = 128 };
    const nib_quantized *arrays = &whole->view.arrays;
    int64_t width = whole->view.format.block_columns, weights = arrays->rows * arrays->columns;
    if (whole->view.format.block_rows != 1 || !width || arrays->columns % width ||
        whole->weights.stride != arrays->columns || has_row_gaps(&whole->view))
        return;
    int64_t band = smaller(BAND_BYTES / dtype_bytes(whole->weights.dtype), weights);
    int64_t columns = larger(band / lanes / width, 1) * width;
    while (columns > width && weights % columns) columns -= width;
    if (columns < smaller(LEAST_COLUMNS, arrays->columns)) return;
    resize(whole, weights / columns, columns);
    close_gaps(whole);
}

// `columns` must begin a block.
static void cut(const struct quantize_job *job, int64_t expert, nib_range rows, nib_range columns,
                struct part *part) {
    *part = (struct part){*job->target, *job->weights};
    nib_quantized *arrays = &part->view.arrays;
    part->weights.data = matrix_at(job->weights, expert * arrays->rows + rows.begin, columns.begin);
    if (arrays->global_scale) arrays->global_scale += expert;
    FOR_EACH_ROLE (role) {
        nib_plane *plane = (nib_plane *)strided_plane(arrays, role);
        if (plane && plane->data)
            plane->data =
                plane_row(plane, expert, rows.begin) + bytes_of(job->target, role, columns.begin);
    }
    arrays->experts = 1;
    resize(part, rows.end - rows.begin, columns.end - columns.begin);
}

void nib_cut_rest(const struct quantize_job *job, const struct cuts *cuts, int64_t expert,
                  nib_range rows, struct part *part) {
    cut(job, expert, rows, (nib_range){cuts->alone_columns, job->target->arrays.columns}, part);
}

void nib_fold_row(const struct quantize_job *job, const struct cuts *cuts, int64_t expert,
                  int64_t row, struct part *part) {
    cut(job, expert, (nib_range){row, row + cuts->pieces}, (nib_range){0, cuts->piece_columns},
        part);
    close_gaps(part);
}
