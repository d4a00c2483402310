// Transposes planes a tile at a time. Tiles go in square patches, whose rows are long enough on
// both sides for memory to be quick.
#include "cpu/cpu.h"
#include "runtime/parallel.h"

#include <string.h>

enum { LEAST_BYTES = 64 << 10 }; // worth a thread

// Sizes are in entries, and rows and columns are those of `from`.
struct transposition {
    const struct tier *tier;
    enum transposing kind;
    nib_plane to, from;
    struct extent extent;
    int64_t tile, patch;  // their sides
    int64_t down, across; // the patches of an expert
};

struct corner {
    int64_t expert, row, column;
};

static int64_t bytes_of(const struct transposition *job, int64_t entries) {
    return entries * entry_bits(job->kind) / 8;
}

static struct corner corner_of(const struct transposition *job, int64_t patch) {
    int64_t line = patch / job->across;
    return (struct corner){line / job->down, line % job->down * job->patch,
                           patch % job->across * job->patch};
}

static struct corner mirrored(struct corner corner) {
    return (struct corner){corner.expert, corner.column, corner.row};
}

static uint8_t *entry_at(const struct transposition *job, const nib_plane *plane,
                         struct corner at) {
    return plane_row(plane, at.expert, at.row) + bytes_of(job, at.column);
}

static struct tile_side side_of(const struct transposition *job, const nib_plane *plane,
                                struct corner next_patch) {
    return (struct tile_side){
        NULL,
        plane->row_bytes,
        {entry_at(job, plane, next_patch), plane->row_bytes, bytes_of(job, job->patch), 0}};
}

static void copy_rows(struct tile_side to, struct tile_side from, int64_t rows, int64_t bytes) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(to.data + row * to.row_bytes, from.data + row * from.row_bytes, (size_t)bytes);
}

static void move_cut_tile(const struct transposition *job, struct tile_side to,
                          struct tile_side from, int64_t rows, int64_t columns) {
    _Alignas(CACHE_LINE) uint8_t copies[2][MOST_TILE_SIDE * TILE_BYTES];
    struct tile_side in = {copies[0], TILE_BYTES, .ahead.row = copies[0]};
    struct tile_side out = {copies[1], TILE_BYTES, .ahead.row = copies[1]};
    memset(in.data, 0, (size_t)job->tile * TILE_BYTES); // the kernel mixes padding into its XORs
    copy_rows(in, from, rows, bytes_of(job, columns));
    job->tier->shuffle->transpose_tile(job->kind, &out, &in);
    copy_rows(to, out, columns, bytes_of(job, rows));
}

static void move_patch(const struct transposition *job, int64_t patch) {
    struct corner first = corner_of(job, patch), next = corner_of(job, patch + 1), at = first;
    int64_t bottom = smaller(first.row + job->patch, job->extent.rows);
    int64_t right = smaller(first.column + job->patch, job->extent.columns);
    struct tile_side from = side_of(job, &job->from, next),
                     to = side_of(job, &job->to, mirrored(next));
    int64_t rows_ahead = job->tile * job->tile / job->patch; // a tile's share of the next patch
    // Along the rows of `to`, since stores suffer more than loads from a power-of-two stride.
    for (; at.column < right; at.column += job->tile)
        for (at.row = first.row; at.row < bottom; at.row += job->tile) {
            from.data = entry_at(job, &job->from, at);
            to.data = entry_at(job, &job->to, mirrored(at));
            int64_t rows = smaller(job->tile, bottom - at.row);
            int64_t columns = smaller(job->tile, right - at.column);
            if (rows == job->tile && columns == job->tile)
                job->tier->shuffle->transpose_tile(job->kind, &to, &from);
            else
                move_cut_tile(job, to, from, rows, columns);
            from.ahead.row += rows_ahead * from.row_bytes;
            to.ahead.row += rows_ahead * to.row_bytes;
        }
}

static void move_patches(const void *argument, int worker, nib_range patches) {
    (void)worker;
    for (int64_t patch = patches.begin; patch < patches.end; patch++) move_patch(argument, patch);
}

void nib_cpu_transpose(const nib_context *context, const struct transpose_job *asked) {
    enum transposing kind = asked->kind;
    struct extent extent = asked->extent;
    int64_t tile = 8 * TILE_BYTES / entry_bits(kind);
    // Two patches of each side stay in the second-level cache.
    int64_t patch = tile * (tile == MOST_TILE_SIDE ? 4 : 8);
    struct transposition job = {context->tier,
                                kind,
                                asked->to,
                                asked->from,
                                extent,
                                tile,
                                patch,
                                divide_up(extent.rows, patch),
                                divide_up(extent.columns, patch)};
    int64_t bytes = bytes_of(&job, smaller(patch, extent.rows) * smaller(patch, extent.columns));
    int64_t patches = extent.experts * job.down * job.across;
    nib_run_ranges(context, patches * bytes / LEAST_BYTES, patches, move_patches, &job);
}
