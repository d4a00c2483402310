// Checking, scanning and padding grids, and inverting orders.
#include "layouts/grid.h"

#include "runtime/parallel.h"

#include <stdatomic.h>

// Leaves room to pad a grid and to count its bits.
static const int64_t MOST_GRID_BYTES = (int64_t)1 << 48;

enum { LEAST_BYTES = 256 << 10 }; // worth a thread

nib_status nib_check_grid(nib_context *context, const char *name, const nib_grid *given,
                          int64_t entry_bytes, nib_grid *grid) {
    REQUIRE(context, given, "%s is NULL", name);
    *grid = *given;
    if (!grid->experts) grid->experts = 1;
    REQUIRE(context,
            grid->experts > 0 && grid->rows > 0 && grid->columns > 0 && grid->entry_bytes > 0,
            "%s is " GRID_FORMAT "; each must be positive", name, GRID_VALUES(*grid));
    REQUIRE(context, entry_bytes == ANY || grid->entry_bytes == entry_bytes,
            "%s has %" PRId64 "-byte entries; expected %" PRId64 "-byte ones", name,
            grid->entry_bytes, entry_bytes);
    int64_t bytes = 0;
    if (checked_multiply_add(grid->experts, grid->rows, 0, &bytes) &&
        checked_multiply_add(bytes, grid->columns, 0, &bytes) &&
        checked_multiply_add(bytes, grid->entry_bytes, 0, &bytes) && bytes <= MOST_GRID_BYTES)
        return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED, "%s is " GRID_FORMAT "; the limit is 2^48 bytes", name,
                GRID_VALUES(*grid));
}

nib_status nib_check_grid_like(nib_context *context, const char *name, const nib_grid *given,
                               const nib_grid *wanted) {
    nib_grid grid;
    TRY(nib_check_grid(context, name, given, ANY, &grid));
    REQUIRE(context,
            grid.experts == wanted->experts && grid.rows == wanted->rows &&
                grid.columns == wanted->columns && grid.entry_bytes == wanted->entry_bytes,
            "%s is " GRID_FORMAT "; expected " GRID_FORMAT, name, GRID_VALUES(grid),
            GRID_VALUES(*wanted));
    REQUIRE(context, grid.data, "%s.data is NULL", name);
    return NIB_OK;
}

struct scan {
    const uint8_t *bytes;
    _Atomic uint8_t *largest;
};

static void scan_bytes(const void *argument, int worker, nib_range range) {
    (void)worker;
    const struct scan *job = argument;
    const uint8_t *bytes = job->bytes;
    uint8_t found = 0, known = *job->largest;
    for (int64_t i = range.begin; i < range.end; i++) found = bytes[i] > found ? bytes[i] : found;
    while (found > known && !atomic_compare_exchange_weak(job->largest, &known, found)) {
    }
}

uint8_t nib_largest_byte(const nib_context *context, const uint8_t *bytes, int64_t count) {
    _Atomic uint8_t largest = 0;
    if (readable(context, bytes, count))
        nib_run_ranges(context, count / LEAST_BYTES, count, scan_bytes,
                       &(struct scan){bytes, &largest});
    return largest;
}

struct padding {
    nib_grid from, to;
    int64_t parts;
};

static void pad_rows(const void *argument, int worker, nib_range rows) {
    (void)worker;
    const struct padding *job = argument;
    int64_t from_bytes = job->from.columns / job->parts * job->from.entry_bytes;
    int64_t to_bytes = job->to.columns / job->parts * job->to.entry_bytes;
    for (int64_t i = rows.begin; i < rows.end; i++) {
        int64_t row = i % job->to.rows, from_row = i / job->to.rows * job->from.rows + row;
        int64_t kept = row < job->from.rows ? smaller(from_bytes, to_bytes) : 0;
        for (int64_t part = 0; part < job->parts; part++) {
            uint8_t *to = (uint8_t *)job->to.data + (i * job->parts + part) * to_bytes;
            if (kept)
                memcpy(to, (uint8_t *)job->from.data + (from_row * job->parts + part) * from_bytes,
                       (size_t)kept);
            memset(to + kept, 0, (size_t)(to_bytes - kept));
        }
    }
}

nib_status nib_pad(nib_context *context, const nib_grid *from, const nib_grid *to, int64_t parts) {
    REQUIRE_CONTEXT(context);
    TRY(check_on_host(context, "padding"));
    struct padding job = {.parts = parts};
    TRY(nib_check_grid(context, "from", from, ANY, &job.from));
    TRY(nib_check_grid(context, "to", to, from->entry_bytes, &job.to));
    REQUIRE_POINTER(context, from->data);
    REQUIRE_POINTER(context, to->data);
    REQUIRE(context, job.to.experts == job.from.experts,
            "to has %" PRId64 " experts, but from has %" PRId64, job.to.experts, job.from.experts);
    REQUIRE(context, parts > 0 && from->columns % parts == 0 && to->columns % parts == 0,
            "%" PRId64 " and %" PRId64 " columns do not both divide into %" PRId64 " parts",
            from->columns, to->columns, parts);
    struct region source = grid_region("from", &job.from);
    TRY(nib_check_apart(context, grid_region("to", &job.to), &source, 1));
    nib_run_ranges(context, grid_bytes(&job.to) / LEAST_BYTES, job.to.experts * job.to.rows,
                   pad_rows, &job);
    return NIB_OK;
}

nib_status nib_invert_order(nib_context *context, const int32_t *order, int64_t count,
                            int32_t *inverse) {
    for (int64_t k = 0; k < count; k++) inverse[k] = -1;
    for (int64_t k = 0; k < count; k++) {
        REQUIRE(context, order[k] >= 0 && order[k] < count && inverse[order[k]] < 0,
                "perm[%" PRId64 "] is %" PRId32 "; it must name each of the %" PRId64
                " inputs once",
                k, order[k], count);
        inverse[order[k]] = (int32_t)k;
    }
    return NIB_OK;
}
