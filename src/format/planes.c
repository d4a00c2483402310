#include "format/planes.h"

const char *nib_plane_name(nib_plane_role role) {
    static const char *const NAMES[NIB_PLANE_ROLES] = {
        "codes", "scales", "zeros", "global_scale", "sub_scales", "minimums", "high_bits"};
    return NAMES[role];
}

nib_plane nib_quantized_plane(const nib_quantized *quantized, nib_plane_role role) {
    if (!quantized) return (nib_plane){0};
    if (role == NIB_PLANE_GLOBAL_SCALE && quantized->global_scale)
        return (nib_plane){quantized->global_scale, sizeof(float), sizeof(float)};
    const nib_plane *plane = strided_plane(quantized, role);
    return plane ? *plane : (nib_plane){0};
}

void nib_quantized_set_plane(nib_quantized *quantized, nib_plane_role role, nib_plane plane) {
    if (!quantized) return;
    if (role == NIB_PLANE_GLOBAL_SCALE) quantized->global_scale = plane.data;
    nib_plane *field = (nib_plane *)strided_plane(quantized, role);
    if (field) *field = plane;
}

// A block of 0 is the whole axis.
static int64_t block_at(int64_t index, int64_t block) { return block ? index / block : 0; }

static int64_t whole_bytes(int64_t bits) { return (bits + 7) / 8; }

static int64_t aligned(int64_t bytes) {
    return (bytes + PLANE_ALIGNMENT - 1) / PLANE_ALIGNMENT * PLANE_ALIGNMENT;
}

static bool shares_bytes(nib_plane_format plane) { return plane.block_columns == 1; }

static nib_plane_extent extent_of(const nib_quantized *arrays, nib_plane_format plane) {
    if (plane.entry == NIB_ENTRY_FLOAT) {
        plane.entry = (nib_entry)(NIB_ENTRY_F32 + arrays->scale_dtype);
        plane.bits = 8 * dtype_bytes(arrays->scale_dtype);
    }
    int bits = shares_bytes(plane) ? plane.bits : 8 * (int)whole_bytes(plane.bits);
    int64_t first_row = block_at(arrays->row_origin, plane.block_rows);
    int64_t last_row = block_at(arrays->row_origin + arrays->rows - 1, plane.block_rows);
    int64_t first = block_at(arrays->column_origin, plane.block_columns);
    int64_t last = block_at(arrays->column_origin + arrays->columns - 1, plane.block_columns);
    // Under act-order any input may use any group, so a shard keeps them all.
    if (arrays->g_idx && !shares_bytes(plane)) first = 0, last = arrays->groups - 1;
    int64_t skipped_bits = first % 8 * bits % 8, columns = last - first + 1;
    return (nib_plane_extent){
        .entry = plane.entry,
        .entry_bits = bits,
        .rows = last_row - first_row + 1,
        .columns = columns,
        .row_bytes = whole_bytes(skipped_bits + columns * bits),
        .first_row = first_row,
        .first_byte = first / 8 * bits + first % 8 * bits / 8,
    };
}

// The columns after which every plane is at the start of an entry and of a byte.
static int64_t column_period(const struct view *view) {
    if (view->format.block_columns && !view->arrays.g_idx) return view->format.block_columns;
    int element = view->format.element;
    int narrowest = high_bits_of(element) ? high_bits_of(element) : low_bits_of(element);
    return narrowest && narrowest < 8 ? 8 / narrowest : 1;
}

static void resolve_scales(struct view *view) {
    nib_quantized *arrays = &view->arrays;
    const nib_format *format = &view->format;
    if (format->scale == NIB_SCALE_F16) arrays->scale_dtype = NIB_F16;
    view->scale_type = format->scale == NIB_SCALE_NONE   ? SCALE_NONE
                       : format->scale == NIB_SCALE_E8M0 ? SCALE_E8M0
                       : format->scale == NIB_SCALE_E4M3 ? SCALE_E4M3
                                                         : (enum scale_type)arrays->scale_dtype;
    if (arrays->g_idx && !arrays->groups)
        arrays->groups = block_at(arrays->columns - 1, format->block_columns) + 1;
}

bool nib_measure_view(struct view *view) {
    const nib_quantized *arrays = &view->arrays;
    const nib_format *format = &view->format;
    resolve_scales(view);
    view->row_phase = format->block_rows ? arrays->row_origin % format->block_rows : 0;
    view->column_phase = arrays->column_origin % column_period(view);

    nib_plane_sizes *sizes = &view->sizes;
    *sizes = (nib_plane_sizes){0};
    FOR_EACH_ROLE (role) {
        if (!has_plane(format, role)) continue;
        nib_plane_extent extent = sizes->planes[role] = extent_of(arrays, format->planes[role]);
        int64_t bytes = 0;
        if (__builtin_mul_overflow(arrays->experts, extent.rows * extent.row_bytes, &bytes) ||
            bytes >= INT64_MAX / 16 - sizes->total_bytes)
            return false;
        sizes->total_bytes += bytes;
        sizes->placed_bytes += (size_t)aligned(bytes);
    }
    sizes->code_row_bytes = sizes->planes[NIB_PLANE_CODES].row_bytes;
    sizes->scale_rows = format->scale ? sizes->planes[NIB_PLANE_SCALES].rows : 1;
    sizes->scale_columns = format->scale ? sizes->planes[NIB_PLANE_SCALES].columns : 1;
    sizes->scale_bytes = entry_bytes(view, NIB_PLANE_SCALES);
    sizes->zero_bytes = entry_bytes(view, NIB_PLANE_ZEROS);
    return true;
}

void nib_place_planes(const struct view *view, uint8_t *memory, nib_quantized *quantized) {
    FOR_EACH_ROLE (role) {
        nib_plane_extent extent = view->sizes.planes[role];
        nib_quantized_set_plane(quantized, role, (nib_plane){.data = extent.entry ? memory : NULL});
        if (memory) memory += aligned(view->arrays.experts * extent.rows * extent.row_bytes);
    }
}
