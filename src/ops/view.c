#include "ops/view.h"

#include "format/planes.h"

static nib_status find_format(nib_context *context, const char *name, nib_format *format,
                              enum rule_kind *rule) {
    REQUIRE(context, name, "the format's name is NULL");
    REQUIRE_POINTER(context, format);
    char problem[MESSAGE_BYTES - 96];
    REQUIRE(context, nib_format_parse(name, format, rule, problem, sizeof problem),
            "unknown format \"%.64s\": %s", name, problem);
    return NIB_OK;
}

nib_status nib_format_describe(nib_context *context, const char *name, nib_format *format) {
    REQUIRE_CONTEXT(context);
    return find_format(context, name, format, &(enum rule_kind){RULE_NONE});
}

static nib_status check_fields(nib_context *context, struct view *view) {
    nib_quantized *arrays = &view->arrays;
    TRY(find_format(context, arrays->format, &view->format, &view->rule));
    if (!arrays->experts) arrays->experts = 1;
    TRY(nib_check_count(context, "rows", arrays->rows, 1, MOST_ROWS));
    TRY(nib_check_count(context, "columns", arrays->columns, 1, MOST_COLUMNS));
    TRY(nib_check_count(context, "experts", arrays->experts, 1, MOST_EXPERTS));
    TRY(nib_check_count(context, "row_origin", arrays->row_origin, 0, INT64_MAX / 2));
    TRY(nib_check_count(context, "column_origin", arrays->column_origin, 0, INT64_MAX / 2));
    TRY(nib_check_dtype(context, "scale_dtype", arrays->scale_dtype));
    if (!arrays->g_idx) return NIB_OK;
    if (!takes_act_order(&view->format))
        return FAIL(context, NIB_UNSUPPORTED, "g_idx is for the int and uint formats, not %s",
                    arrays->format);
    TRY(nib_check_count(context, "groups", arrays->groups, 0, MOST_COLUMNS));
    if (arrays->g_idx_stride)
        TRY(nib_check_count(context, "g_idx_stride", arrays->g_idx_stride, arrays->columns,
                            INT64_MAX / 4 / MOST_EXPERTS));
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

static nib_status check_plane(nib_context *context, struct view *view, nib_plane_role role) {
    const char *name = nib_plane_name(role);
    nib_plane *plane = (nib_plane *)strided_plane(&view->arrays, role);
    if (!has_plane(&view->format, role)) {
        REQUIRE(context, !nib_quantized_plane(&view->arrays, role).data,
                "%s is given, but %s has none", name, view->arrays.format);
        return NIB_OK;
    }
    if (!plane) return NIB_OK; // a global scale may be left out
    int64_t rows = view->sizes.planes[role].rows, row_bytes = view->sizes.planes[role].row_bytes;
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
    FOR_EACH_ROLE (role) TRY(check_plane(context, view, role));
    return NIB_OK;
}

// Anything below `least` wraps round.
static uint8_t largest_above(int least, const uint8_t *entries, int64_t count) {
    uint8_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        uint8_t entry = (uint8_t)(entries[i] - least);
        largest = entry > largest ? entry : largest;
    }
    return largest;
}

// For a plane of small integers that take a byte each.
static nib_status check_entries(nib_context *context, const struct view *view,
                                nib_plane_role role) {
    nib_plane plane = nib_quantized_plane(&view->arrays, role);
    nib_plane_extent extent = view->sizes.planes[role];
    int bits = view->format.planes[role].bits;
    bool is_signed = extent.entry == NIB_ENTRY_SIGNED;
    if ((extent.entry != NIB_ENTRY_UNSIGNED && !is_signed) || bits == extent.entry_bits)
        return NIB_OK;
    int least = least_entry(&view->format, role), most = largest_entry(&view->format, role);
    for (int64_t expert = 0; expert < readable(context, plane.data, view->arrays.experts);
         expert++) {
        if (plane.row_bytes == extent.columns &&
            !(largest_above(least, plane_row(&plane, expert, 0), extent.rows * extent.columns) >>
              bits))
            continue;
        for (int64_t row = 0; row < extent.rows; row++) {
            uint8_t largest = largest_above(least, plane_row(&plane, expert, row), extent.columns);
            REQUIRE(context, largest >> bits == 0,
                    "%s holds %d in row %" PRId64 " of expert %" PRId64
                    "; an entry of %d bits is at least %d and at most %d",
                    nib_plane_name(role), is_signed ? (int8_t)(largest + least) : largest, row,
                    expert, bits, least, most);
        }
    }
    return NIB_OK;
}

// A program that sets the fields one by one may know nothing of those after `groups`.
static void clear_unused_planes(struct view *view) {
    FOR_EACH_ROLE (role)
        if (role > NIB_PLANE_GLOBAL_SCALE && !has_plane(&view->format, role))
            nib_quantized_set_plane(&view->arrays, role, (nib_plane){0});
}

nib_status nib_check_view(nib_context *context, const nib_quantized *given, enum view_depth depth,
                          struct view *view) {
    REQUIRE(context, given, "the quantized weight is NULL");
    *view = (struct view){.arrays = *given};
    TRY(check_fields(context, view));
    clear_unused_planes(view);
    REQUIRE(context, nib_measure_view(view),
            "the size of %" PRId64 " x %" PRId64 " x %" PRId64 " weights overflows",
            view->arrays.experts, given->rows, given->columns);
    if (depth >= VIEW_GROUPS && given->g_idx) TRY(check_g_idx(context, view));
    if (depth >= VIEW_PLANES) TRY(check_planes(context, view));
    if (depth < VIEW_CONTENTS) return NIB_OK;
    FOR_EACH_ROLE (role) TRY(check_entries(context, view, role));
    return NIB_OK;
}

nib_status nib_check_unwritten_view(nib_context *context, const nib_quantized *given,
                                    struct view *view) {
    TRY(nib_check_view(context, given, VIEW_SHAPE, view));
    return check_planes(context, view);
}

// Experts that are not evenly spaced rows count as solid from the first row to the last.
static struct region plane_region(const struct view *view, nib_plane_role role) {
    const char *name = nib_plane_name(role);
    nib_plane plane = nib_quantized_plane(&view->arrays, role);
    int64_t experts = view->arrays.experts;
    int64_t rows = view->sizes.planes[role].rows, row_bytes = view->sizes.planes[role].row_bytes;
    if (!plane.data) return (struct region){.name = name};
    if (experts == 1 || plane.expert_bytes == rows * plane.row_bytes)
        return (struct region){name, plane.data, experts * rows, row_bytes, plane.row_bytes};
    return (struct region){name, plane.data, experts, (rows - 1) * plane.row_bytes + row_bytes,
                           plane.expert_bytes};
}

void nib_view_regions(const struct view *view, struct region regions[VIEW_REGIONS]) {
    const nib_quantized *arrays = &view->arrays;
    int64_t experts = arrays->experts;
    FOR_EACH_ROLE (role) regions[role] = plane_region(view, role);
    int64_t indices = arrays->g_idx ? (experts - 1) * arrays->g_idx_stride + arrays->columns : 0;
    regions[G_IDX_REGION] = array_region("g_idx", arrays->g_idx, indices * 4);
}
