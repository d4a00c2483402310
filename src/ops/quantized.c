// Sizing, allocating and sharding plain arrays.
#include "format/planes.h"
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

nib_status nib_quantized_place(nib_context *context, nib_quantized *quantized, void *memory,
                               size_t bytes) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, memory);
    struct view view;
    TRY(nib_check_view(context, quantized, VIEW_SHAPE, &view));
    REQUIRE(context, bytes >= view.sizes.placed_bytes, "bytes is %zu, but the planes need %zu",
            bytes, view.sizes.placed_bytes);
    REQUIRE(context, (uintptr_t)memory % sizeof(float) == 0,
            "memory is %p, which is not aligned for a float", memory);
    nib_place_planes(&view, memory, quantized);
    return NIB_OK;
}

nib_status nib_quantized_allocate(nib_context *context, nib_quantized *quantized) {
    nib_plane_sizes sizes;
    void *memory = NULL;
    TRY(nib_quantized_sizes(context, quantized, &sizes));
    TRY(nib_allocate(context, sizes.placed_bytes, &memory));
    return nib_quantized_place(context, quantized, memory, sizes.placed_bytes);
}

void nib_quantized_release(nib_context *context, nib_quantized *quantized) {
    if (!context || !quantized || !quantized->codes.data) return;
    context->allocator.release(context->allocator.state, quantized->codes.data);
    FOR_EACH_ROLE (role) nib_quantized_set_plane(quantized, role, (nib_plane){0});
}

static nib_status check_range(nib_context *context, const char *name, nib_range range,
                              int64_t size) {
    REQUIRE(context, range.begin >= 0 && range.begin < range.end && range.end <= size,
            "%s %" PRId64 " to %" PRId64 " are not a part of the weight's %" PRId64, name,
            range.begin, range.end, size);
    return NIB_OK;
}

nib_status nib_shard(nib_context *context, const nib_quantized *whole, nib_range rows,
                     nib_range columns, nib_quantized *shard) {
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, shard);
    struct view view;
    TRY(nib_check_view(context, whole, VIEW_PLANES, &view));
    TRY(check_range(context, "rows", rows, whole->rows));
    TRY(check_range(context, "columns", columns, whole->columns));

    struct view part = view;
    nib_quantized *arrays = &part.arrays;
    arrays->rows = rows.end - rows.begin;
    arrays->columns = columns.end - columns.begin;
    arrays->row_origin += rows.begin;
    arrays->column_origin += columns.begin;
    if (arrays->g_idx) arrays->g_idx += columns.begin;
    (void)nib_measure_view(&part); // which is no larger than the whole
    FOR_EACH_ROLE (role) {
        nib_plane plane = nib_quantized_plane(arrays, role);
        nib_plane_extent from = view.sizes.planes[role], to = part.sizes.planes[role];
        if (!plane.data) continue;
        plane.data =
            plane_row(&plane, 0, to.first_row - from.first_row) + (to.first_byte - from.first_byte);
        nib_quantized_set_plane(arrays, role, plane);
    }
    *shard = *arrays;
    return NIB_OK;
}
