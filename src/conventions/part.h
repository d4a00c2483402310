// What importing a part of a layer shares with the checkpoint library.
#ifndef NIB_CONVENTIONS_PART_H
#define NIB_CONVENTIONS_PART_H

#include "ops/arrays.h"
#include "runtime/arena.h"
#include "runtime/backend.h"
#include "runtime/context.h"

#include <nibblas/conventions.h>

#include <inttypes.h>

static inline int64_t length_of(nib_range range) { return range.end - range.begin; }

// The range as counted from the start of a window around it.
static inline nib_range within(nib_range range, nib_range window) {
    return (nib_range){range.begin - window.begin, range.end - window.begin};
}

static inline nib_status resolve_range(nib_context *context, const char *name, int64_t length,
                                       nib_range *range) {
    if (!range->begin && !range->end) range->end = length;
    REQUIRE(context, range->begin >= 0 && range->begin < range->end && range->end <= length,
            "%s %" PRId64 " to %" PRId64 " are not a part of the layer's %" PRId64, name,
            range->begin, range->end, length);
    return NIB_OK;
}

// Fills in the ranges that mean a whole axis.
static inline nib_status resolve_part(nib_context *context, const nib_part *given, int64_t experts,
                                      int64_t rows, int64_t columns, nib_part *part) {
    *part = given ? *given : (nib_part){0};
    TRY(resolve_range(context, "experts", experts ? experts : 1, &part->experts));
    TRY(resolve_range(context, "rows", rows, &part->rows));
    return resolve_range(context, "columns", columns, &part->columns);
}

// Rows of no bytes give no plane.
static inline nib_plane take_plane(struct arena *arena, int64_t experts, int64_t rows,
                                   int64_t row_bytes) {
    if (!row_bytes) return (nib_plane){0};
    return (nib_plane){take(arena, experts * rows, (size_t)row_bytes), row_bytes, rows * row_bytes};
}

#endif
