// Writes layers as plain floats.
#include "conventions/dtypes.h"
#include "format/format.h"
#include "rewrite/job.h"
#include "rewrite/parts.h"
#include "runtime/numbers.h"

enum { PIECE_WEIGHTS = 1 << 20, COLUMN_STEP = 128 };

struct expansion {
    const struct job *job;
    struct matrix matrix;
    nib_dtype dtype;
    bool transposed; // its pieces are then ranges of columns
    int64_t shape[3];
    struct entry *entry;
};

static nib_status expand_piece(struct worker *worker, struct piece *piece) {
    const struct expansion *expansion = piece->subject;
    struct matrix matrix = expansion->matrix;
    const nib_layer *layer = matrix.layer;
    bool transposed = expansion->transposed;
    nib_part part = nib_matrix_part(&matrix, piece->expert,
                                    transposed ? (nib_range){0, matrix.rows} : piece->range);
    if (transposed) part.columns = piece->range;
    nib_matrix floats;
    TRY(nib_part_floats(worker, layer, &part, expansion->dtype, &floats));

    int64_t line = transposed ? matrix.rows : layer->columns, bytes = dtype_bytes(floats.dtype);
    int64_t first = piece->expert * matrix.rows * layer->columns + piece->range.begin * line;
    struct place place = {first * bytes, .bytes = floats.rows * floats.columns * bytes};
    void *data = floats.data;
    if (transposed) {
        NEED(data = nib_worker_take(worker, place.bytes));
        TRY(nib_transpose_matrix(
            worker->context, &floats,
            &(nib_matrix){data, floats.dtype, floats.columns, floats.rows, 0}));
    }
    TRY(nib_write_entry(worker, expansion->job, expansion->entry, place, data));
    if (!transposed || piece->range.end == layer->columns) forget_part(layer, &part);
    return NIB_OK;
}

nib_status nib_add_expansion(struct job *job, const char *name, struct matrix matrix,
                             int64_t experts, nib_dtype dtype, bool transposed) {
    int64_t columns = matrix.layer->columns;
    int64_t lines = transposed ? columns : matrix.rows, line = transposed ? matrix.rows : columns;
    struct expansion *expansion = nib_pool_take(&job->pool, 1, sizeof *expansion);
    NEED(expansion);
    *expansion =
        (struct expansion){job, matrix, dtype, transposed, .shape = {experts, lines, line}};

    struct piece piece = {expand_piece, expansion, .bytes = lines * line * dtype_bytes(dtype)};
    nib_tensor tensor = {.name = name,
                         .dtype = name_of_dtype(dtype),
                         .bits = 8 * dtype_bytes(dtype),
                         .rank = experts ? 3 : 2,
                         .shape = expansion->shape + !experts,
                         .bytes = larger(experts, 1) * piece.bytes};
    TRY(nib_add_entry(job, tensor, &expansion->entry));
    int64_t step = round_up(divide_up(PIECE_WEIGHTS, line), transposed ? COLUMN_STEP : 64);
    for (; piece.expert < larger(experts, 1); piece.expert++)
        TRY(nib_add_pieces(&job->pool, &job->pieces, piece, lines, step));
    return NIB_OK;
}
