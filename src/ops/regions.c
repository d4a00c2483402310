#include "ops/regions.h"

static uintptr_t end_of(struct region region) {
    return (uintptr_t)region.data +
           (uintptr_t)((region.rows - 1) * region.stride + region.row_bytes);
}

static bool overlap(struct region a, struct region b) {
    if (!a.rows || !a.row_bytes || !b.rows || !b.row_bytes) return false;
    if ((uintptr_t)a.data > (uintptr_t)b.data) return overlap(b, a);
    if (end_of(a) <= (uintptr_t)b.data) return false;
    if (a.stride != b.stride && b.rows > 1) return true;
    // Different columns of one array interleave without touching.
    int64_t column = (int64_t)((uintptr_t)b.data - (uintptr_t)a.data) % a.stride;
    return column < a.row_bytes || column + b.row_bytes > a.stride;
}

nib_status nib_check_apart(nib_context *context, struct region output, const struct region *others,
                           size_t count) {
    for (size_t i = 0; i < count; i++)
        REQUIRE(context, !overlap(output, others[i]), "%s at %p overlaps %s at %p", output.name,
                output.data, others[i].name, others[i].data);
    return NIB_OK;
}
