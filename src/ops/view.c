#include "ops/view.h"

nib_status nib_format_describe(nib_context *context, const char *name, nib_format *format) {
    REQUIRE_CONTEXT(context);
    REQUIRE(context, name, "the format's name is NULL");
    REQUIRE_POINTER(context, format);
    nib_format parsed;
    const char *problem = nib_format_parse(name, &parsed);
    REQUIRE(context, !problem, "unknown format \"%.64s\": %s", name, problem);
    *format = parsed;
    return NIB_OK;
}

static nib_status check_fields(nib_context *context, struct view *view) {
    nib_quantized *arrays = &view->arrays;
    TRY(nib_format_describe(context, arrays->format, &view->format));
    if (!arrays->experts) arrays->experts = 1;
    TRY(nib_check_count(context, "rows", arrays->rows, 1, MOST_ROWS));
    TRY(nib_check_count(context, "columns", arrays->columns, 1, MOST_COLUMNS));
    TRY(nib_check_count(context, "experts", arrays->experts, 1, MOST_EXPERTS));
    TRY(nib_check_count(context, "row_origin", arrays->row_origin, 0, INT64_MAX / 2));
    TRY(nib_check_count(context, "column_origin", arrays->column_origin, 0, INT64_MAX / 2));
    TRY(nib_check_dtype(context, "scale_dtype", arrays->scale_dtype));
    if (!arrays->g_idx) return NIB_OK;
    if (!is_integer(view->format.element))
        return FAIL(context, NIB_UNSUPPORTED, "g_idx is for integer formats, not %s",
                    arrays->format);
    TRY(nib_check_count(context, "groups", arrays->groups, 0, MOST_COLUMNS));
    if (arrays->g_idx_stride)
        TRY(nib_check_count(context, "g_idx_stride", arrays->g_idx_stride, arrays->columns,
                            INT64_MAX / 4 / MOST_EXPERTS));
    return NIB_OK;
}

static void find_phases(struct view *view) {
    const nib_quantized *arrays = &view->arrays;
    const nib_format *format = &view->format;
    bool has_runs = format->block_columns && !arrays->g_idx;
    int64_t codes_per_byte = format->bits == 4 ? 2 : 1;
    view->row_phase = format->block_rows ? arrays->row_origin % format->block_rows : 0;
    view->column_phase =
        arrays->column_origin % (has_runs ? format->block_columns : codes_per_byte);
}

static enum scale_type scale_type_of(const struct view *view) {
    switch (view->format.scale) {
    case NIB_SCALE_FLOAT: return (enum scale_type)view->arrays.scale_dtype;
    case NIB_SCALE_E8M0: return SCALE_E8M0;
    case NIB_SCALE_E4M3: return SCALE_E4M3;
    default: return SCALE_NONE;
    }
}

static nib_status measure(nib_context *context, struct view *view) {
    nib_quantized *arrays = &view->arrays;
    const nib_format *format = &view->format;
    nib_plane_sizes *sizes = &view->sizes;
    int64_t float_bytes = dtype_bytes(arrays->scale_dtype);
    sizes->code_row_bytes = divide_up((first_nibble(view) + arrays->columns) * format->bits, 8);
    sizes->scale_rows = scale_row(view, arrays->rows - 1) + 1;
    sizes->scale_columns = scale_column(view, arrays->columns - 1) + 1;
    if (arrays->g_idx) {
        int64_t width = format->block_columns ? format->block_columns : arrays->columns;
        if (!arrays->groups) arrays->groups = divide_up(arrays->columns, width);
        sizes->scale_columns = arrays->groups;
    }
    sizes->scale_bytes =
        format->scale == NIB_SCALE_FLOAT ? float_bytes : format->scale != NIB_SCALE_NONE;
    sizes->zero_bytes =
        format->zero == NIB_ZERO_OFFSET ? float_bytes : format->zero != NIB_ZERO_NONE;

    int64_t expert_bytes =
        arrays->rows * sizes->code_row_bytes +
        sizes->scale_rows * sizes->scale_columns * (sizes->scale_bytes + sizes->zero_bytes) +
        (format->has_global_scale ? 4 : 0);
    REQUIRE(context,
            checked_multiply_add(arrays->experts, expert_bytes, 0, &sizes->total_bytes) &&
                sizes->total_bytes < INT64_MAX / 16,
            "the size of %" PRId64 " x %" PRId64 " x %" PRId64 " weights overflows",
            arrays->experts, arrays->rows, arrays->columns);
    return NIB_OK;
}

static nib_status check_g_idx(nib_context *context, const struct view *view) {
    const nib_quantized *arrays = &view->arrays;
    for (int64_t expert = 0; expert < order_count(view); expert++) {
        const int32_t *g_idx = expert_g_idx(view, expert);
        for (int64_t k = 0; k < arrays->columns; k++)
            REQUIRE(context, g_idx[k] >= 0 && g_idx[k] < arrays->groups,
                    "g_idx[%" PRId64 "] of expert %" PRId64 " is %" PRId32 ", outside the %" PRId64
                    " groups",
                    k, expert, g_idx[k], arrays->groups);
    }
    return NIB_OK;
}

static nib_status check_plane(nib_context *context, const struct view *view, const char *name,
                              nib_plane *plane, int64_t rows, int64_t row_bytes) {
    if (!row_bytes) {
        REQUIRE(context, !plane->data, "%s is given, but %s has none", name, view->arrays.format);
        return NIB_OK;
    }
    REQUIRE(context, plane->data, "%s.data is NULL, but %s needs it", name, view->arrays.format);
    if (!plane->row_bytes) plane->row_bytes = row_bytes;
    REQUIRE(context, plane->row_bytes >= row_bytes,
            "%s.row_bytes is %" PRId64 ", less than the %" PRId64 " of a row", name,
            plane->row_bytes, row_bytes);
    int64_t compact = 0, extent = 0;
    REQUIRE(context, checked_multiply_add(rows, plane->row_bytes, 0, &compact),
            "%s overflows: %" PRId64 " rows of %" PRId64 " bytes", name, rows, plane->row_bytes);
    if (!plane->expert_bytes) plane->expert_bytes = compact;
    int64_t needed = compact - plane->row_bytes + row_bytes;
    REQUIRE(context, plane->expert_bytes >= needed,
            "%s.expert_bytes is %" PRId64 ", less than the %" PRId64 " of an expert", name,
            plane->expert_bytes, needed);
    REQUIRE(context, checked_multiply_add(view->arrays.experts, plane->expert_bytes, 0, &extent),
            "%s overflows: %" PRId64 " experts of %" PRId64 " bytes", name, view->arrays.experts,
            plane->expert_bytes);
    return NIB_OK;
}

static nib_status check_planes(nib_context *context, struct view *view) {
    nib_quantized *arrays = &view->arrays;
    const nib_plane_sizes *sizes = &view->sizes;
    TRY(check_plane(context, view, "codes", &arrays->codes, arrays->rows, sizes->code_row_bytes));
    TRY(check_plane(context, view, "scales", &arrays->scales, sizes->scale_rows,
                    sizes->scale_columns * sizes->scale_bytes));
    TRY(check_plane(context, view, "zeros", &arrays->zeros, sizes->scale_rows,
                    sizes->scale_columns * sizes->zero_bytes));
    REQUIRE(context, view->format.has_global_scale || !arrays->global_scale,
            "global_scale is given, but %s has none", arrays->format);
    return NIB_OK;
}

static nib_status check_zero_points(nib_context *context, const struct view *view) {
    int64_t experts = readable(context, view->arrays.zeros.data, view->arrays.experts);
    for (int64_t expert = 0; expert < experts; expert++)
        for (int64_t row = 0; row < view->arrays.rows; row++) {
            const uint8_t *zeros = plane_row(&view->arrays.zeros, expert, row);
            uint8_t largest = 0;
            for (int64_t g = 0; g < view->sizes.scale_columns; g++)
                largest = zeros[g] > largest ? zeros[g] : largest;
            REQUIRE(context, largest >> view->format.bits == 0,
                    "zeros holds %d in row %" PRId64 " of expert %" PRId64
                    "; a 4-bit zero point is at most 15",
                    largest, row, expert);
        }
    return NIB_OK;
}

nib_status nib_check_view(nib_context *context, const nib_quantized *given, enum view_depth depth,
                          struct view *view) {
    REQUIRE(context, given, "the quantized weight is NULL");
    *view = (struct view){.arrays = *given};
    TRY(check_fields(context, view));
    view->scale_type = scale_type_of(view);
    find_phases(view);
    TRY(measure(context, view));
    if (depth >= VIEW_GROUPS && given->g_idx) TRY(check_g_idx(context, view));
    if (depth >= VIEW_PLANES) TRY(check_planes(context, view));
    if (depth >= VIEW_CONTENTS && view->format.zero == NIB_ZERO_POINT && view->format.bits == 4)
        TRY(check_zero_points(context, view));
    return NIB_OK;
}

nib_status nib_check_unwritten_view(nib_context *context, const nib_quantized *given,
                                    struct view *view) {
    TRY(nib_check_view(context, given, VIEW_SHAPE, view));
    return check_planes(context, view);
}

// Experts that are not evenly spaced rows count as solid from the first row to the last.
static struct region plane_region(const char *name, const nib_plane *plane, int64_t experts,
                                  int64_t rows, int64_t row_bytes) {
    if (!row_bytes) return (struct region){.name = name};
    if (experts == 1 || plane->expert_bytes == rows * plane->row_bytes)
        return (struct region){name, plane->data, experts * rows, row_bytes, plane->row_bytes};
    return (struct region){name, plane->data, experts, (rows - 1) * plane->row_bytes + row_bytes,
                           plane->expert_bytes};
}

void nib_view_regions(const struct view *view, struct region regions[VIEW_REGIONS]) {
    const nib_quantized *arrays = &view->arrays;
    const nib_plane_sizes *sizes = &view->sizes;
    int64_t experts = arrays->experts;
    regions[CODES_REGION] =
        plane_region("codes", &arrays->codes, experts, arrays->rows, sizes->code_row_bytes);
    regions[SCALES_REGION] = plane_region("scales", &arrays->scales, experts, sizes->scale_rows,
                                          sizes->scale_columns * sizes->scale_bytes);
    regions[ZEROS_REGION] = plane_region("zeros", &arrays->zeros, experts, sizes->scale_rows,
                                         sizes->scale_columns * sizes->zero_bytes);
    regions[GLOBAL_SCALE_REGION] = array_region("global_scale", arrays->global_scale, experts * 4);
    int64_t indices = arrays->g_idx ? (experts - 1) * arrays->g_idx_stride + arrays->columns : 0;
    regions[G_IDX_REGION] = array_region("g_idx", arrays->g_idx, indices * 4);
}
