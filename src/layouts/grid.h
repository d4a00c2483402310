// What the calls of layouts.h share.
#ifndef NIB_LAYOUTS_GRID_H
#define NIB_LAYOUTS_GRID_H

#include "ops/arrays.h"
#include "ops/view.h"

#include <nibblas/layouts.h>

#define GRID_FORMAT "[%" PRId64 ", %" PRId64 ", %" PRId64 "] of %" PRId64 "-byte entries"
#define GRID_VALUES(grid) (grid).experts, (grid).rows, (grid).columns, (grid).entry_bytes

// These two are for a checked grid.
static inline int64_t grid_bytes(const nib_grid *grid) {
    return grid->experts * grid->rows * grid->columns * grid->entry_bytes;
}

static inline struct region grid_region(const char *name, const nib_grid *grid) {
    return array_region(name, grid->data, grid_bytes(grid));
}

static inline nib_status check_on_host(nib_context *context, const char *what) {
    if (context->backend->on_host) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED, "%s needs a CPU context, and this one is %s", what,
                context->backend->name);
}

// Fills in `experts`, and does not look at `data`. `entry_bytes` may be ANY.
nib_status nib_check_grid(nib_context *context, const char *name, const nib_grid *given,
                          int64_t entry_bytes, nib_grid *grid);

// Requires `given` to have data, and the shape of the checked grid `wanted`.
nib_status nib_check_grid_like(nib_context *context, const char *name, const nib_grid *given,
                               const nib_grid *wanted);

// 0 for memory that the host cannot read.
uint8_t nib_largest_byte(const nib_context *context, const uint8_t *bytes, int64_t count);

// Fails unless `order` is a permutation.
nib_status nib_invert_order(nib_context *context, const int32_t *order, int64_t count,
                            int32_t *inverse);

#endif
