// Grids in guarded buffers.
#ifndef TESTS_LAYOUTS_GRIDS_H
#define TESTS_LAYOUTS_GRIDS_H

#include "support/arrays.h"
#include "support/buffers.h"
#include "support/refusal.h"

#include <nibblas/layouts.h>

#include <string.h>

static inline int64_t bytes_of(const nib_grid *grid) {
    return (grid->experts ? grid->experts : 1) * grid->rows * grid->columns * grid->entry_bytes;
}

// Full of 0xFF.
static inline nib_grid with_buffer(nib_grid grid, int64_t alignment) {
    grid.data = new_buffer(bytes_of(&grid), alignment);
    return grid;
}

#endif
