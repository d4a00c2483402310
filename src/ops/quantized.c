// Sizing, allocating and sharding plain arrays.
#include "ops/view.h"

nib_status nib_quantized_sizes(nib_context *context, const nib_quantized *quantized,
                               nib_plane_sizes *sizes) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, sizes);
    struct view view;
    TRY(nib_check_view(context, quantized, VIEW_SHAPE, &view));
    *sizes = view.sizes;
    return NIB_OK;
}

nib_status nib_quantized_check(nib_context *context, const nib_quantized *quantized) {
    REQUIRE_CONTEXT(context);
    struct view view;
    return nib_check_view(context, quantized, VIEW_CONTENTS, &view);
}

static nib_plane take_plane(struct arena *arena, int64_t rows, int64_t row_bytes) {
    return (nib_plane){.data = row_bytes ? take(arena, rows, (size_t)row_bytes) : NULL};
}

void nib_take_planes(struct arena *arena, const struct view *view, nib_quantized *quantized) {
    const nib_plane_sizes *sizes = &view->sizes;
    int64_t experts = view->arrays.experts, scale_rows = experts * sizes->scale_rows;
    quantized->codes = take_plane(arena, experts * view->arrays.rows, sizes->code_row_bytes);
    quantized->scales = take_plane(arena, scale_rows, sizes->scale_columns * sizes->scale_bytes);
    quantized->zeros = take_plane(arena, scale_rows, sizes->scale_columns * sizes->zero_bytes);
    quantized->global_scale =
        view->format.has_global_scale ? take(arena, experts, sizeof(float)) : NULL;
}

nib_status nib_quantized_allocate(nib_context *context, nib_quantized *quantized) {
    REQUIRE_CONTEXT(context);
    struct view view;
    TRY(nib_check_view(context, quantized, VIEW_SHAPE, &view));
    struct arena measured = {0};
    nib_take_planes(&measured, &view, &(nib_quantized){0});
    void *memory = NULL;
    TRY(nib_allocate(context, measured.used, &memory));
    nib_take_planes(&(struct arena){.memory = memory}, &view, quantized);
    return NIB_OK;
}

void nib_quantized_release(nib_context *context, nib_quantized *quantized) {
    if (!context || !quantized || !quantized->codes.data) return;
    context->allocator.release(context->allocator.state, quantized->codes.data);
    quantized->codes = quantized->scales = quantized->zeros = (nib_plane){0};
    quantized->global_scale = NULL;
}

static nib_status check_range(nib_context *context, const char *name, nib_range range,
                              int64_t size) {
    REQUIRE(context, range.begin >= 0 && range.begin < range.end && range.end <= size,
            "%s %" PRId64 " to %" PRId64 " are not a part of the weight's %" PRId64, name,
            range.begin, range.end, size);
    return NIB_OK;
}

static void advance(nib_plane *plane, int64_t row, int64_t bytes) {
    if (plane->data) plane->data = plane_row(plane, 0, row) + bytes;
}

nib_status nib_shard(nib_context *context, const nib_quantized *whole, nib_range rows,
                     nib_range columns, nib_quantized *shard) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, shard);
    struct view view;
    TRY(nib_check_view(context, whole, VIEW_PLANES, &view));
    TRY(check_range(context, "rows", rows, whole->rows));
    TRY(check_range(context, "columns", columns, whole->columns));

    // Under act-order any input may use any group, so the shard keeps every column of scales.
    int64_t row = scale_row(&view, rows.begin);
    int64_t column = whole->g_idx ? 0 : scale_column(&view, columns.begin);
    *shard = view.arrays;
    advance(&shard->codes, rows.begin,
            (first_nibble(&view) + columns.begin) * view.format.bits / 8);
    advance(&shard->scales, row, column * view.sizes.scale_bytes);
    advance(&shard->zeros, row, column * view.sizes.zero_bytes);
    if (shard->g_idx) shard->g_idx += columns.begin;
    shard->rows = rows.end - rows.begin;
    shard->columns = columns.end - columns.begin;
    shard->row_origin += rows.begin;
    shard->column_origin += columns.begin;
    return NIB_OK;
}
