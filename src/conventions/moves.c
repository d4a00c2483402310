#include "conventions/moves.h"

#include "runtime/parallel.h"

#include <stdatomic.h>

enum { LEAST_BYTES = 64 << 10 }; // worth a thread

struct items {
    item_step *step;
    const void *job;
    _Atomic int64_t *first_failed;
};

static void take_steps(const void *argument, int worker, nib_range range) {
    (void)worker;
    const struct items *items = argument;
    for (int64_t item = range.begin; item < range.end; item++) {
        if (items->step(items->job, item)) continue;
        int64_t known = atomic_load(items->first_failed);
        while (item < known && !atomic_compare_exchange_weak(items->first_failed, &known, item)) {
        }
        return;
    }
}

int64_t nib_for_each(const nib_context *context, int64_t count, int64_t bytes, item_step *step,
                     const void *job) {
    _Atomic int64_t first_failed = count;
    nib_run_ranges(context, count * bytes / LEAST_BYTES, count, take_steps,
                   &(struct items){step, job, &first_failed});
    int64_t failed = atomic_load(&first_failed);
    return failed < count ? failed : ALL_WELL;
}

struct copy {
    nib_plane to, from;
    struct extent extent;
    int64_t band_rows, bands;
    uint8_t flip;
};

static void copy_bytes(uint8_t *restrict to, const uint8_t *restrict from, int64_t bytes,
                       uint8_t flip) {
    if (!flip)
        memcpy(to, from, (size_t)bytes);
    else
        for (int64_t i = 0; i < bytes; i++) to[i] = from[i] ^ flip;
}

static bool copy_band(const void *job, int64_t item) {
    const struct copy *copy = job;
    int64_t expert = item / copy->bands, first = item % copy->bands * copy->band_rows;
    int64_t rows = smaller(copy->band_rows, copy->extent.rows - first);
    int64_t bytes = copy->extent.columns;
    if (copy->to.row_bytes == bytes && copy->from.row_bytes == bytes) bytes *= rows, rows = 1;
    for (int64_t row = first; row < first + rows; row++)
        copy_bytes(plane_row(&copy->to, expert, row), plane_row(&copy->from, expert, row), bytes,
                   copy->flip);
    return true;
}

void nib_copy_rows(const nib_context *context, nib_plane to, nib_plane from, struct extent extent,
                   uint8_t flip) {
    int64_t band_rows = smaller(divide_up(LEAST_BYTES, extent.columns), extent.rows);
    struct copy copy = {to, from, extent, band_rows, divide_up(extent.rows, band_rows), flip};
    nib_for_each(context, extent.experts * copy.bands, band_rows * extent.columns, copy_band,
                 &copy);
}
