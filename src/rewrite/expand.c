#include "rewrite/expand.h"

#include "conventions/dtypes.h"
#include "format/format.h"
#include "runtime/numbers.h"

enum { PIECE_WEIGHTS = 1 << 20, COLUMN_STEP = 128 };

// The pieces of a transposed tensor are ranges of columns. Others cover their rows in every source.
struct output {
    const struct job *job;
    struct expansion of;
    struct matrix sources[2];
    int64_t source_count;
    int64_t shape[3];
    struct entry *entry;
};

static nib_status read_divided(struct worker *worker, const struct expansion *of,
                               const nib_layer *layer, const nib_part *part,
                               const nib_matrix *floats) {
    if (!of->divisors) return nib_layer_expand(worker->context, layer, part, floats);
    nib_matrix exact = {NULL, NIB_F32, floats->rows, floats->columns, floats->columns}, stored;
    nib_matrix divisors = {nib_worker_take(worker, 4 * layer->columns), NIB_F32, 1, layer->columns,
                           0};
    exact.data = nib_worker_take(worker, 4 * exact.rows * exact.columns);
    NEED(exact.data && divisors.data);
    TRY(nib_layer_expand(worker->context, layer, part, &exact));
    TRY(nib_tensor_matrix(worker->context, of->divisors, &stored));
    TRY(nib_convert_matrix(worker->context, &stored, &divisors));
    const float *by = (float *)divisors.data + part->columns.begin;
    for (int64_t row = 0; row < exact.rows; row++)
        for (int64_t column = 0; column < exact.columns; column++)
            ((float *)exact.data)[row * exact.columns + column] /= by[column];
    return nib_convert_matrix(worker->context, &exact, floats);
}

static nib_status expand_rows(struct worker *worker, struct piece *piece) {
    const struct output *output = piece->subject;
    int64_t columns = output->shape[2], line = columns * dtype_bytes(output->of.dtype);
    nib_matrix floats = {NULL, output->of.dtype, piece->range.end - piece->range.begin, columns, 0};
    NEED(floats.data = nib_worker_take(worker, floats.rows * line));
    for (int64_t i = 0; i < output->source_count; i++) {
        const struct matrix *source = &output->sources[i];
        nib_part part = nib_matrix_part(source, piece->expert, piece->range);
        TRY(read_divided(worker, &output->of, source->layer, &part, &floats));
        int64_t row = piece->expert * output->shape[1] + i * source->rows + piece->range.begin;
        TRY(nib_write_entry(worker, output->job, output->entry,
                            (struct file_range){row * line, .bytes = floats.rows * line},
                            floats.data));
        nib_release_part(source->layer, &part);
    }
    return NIB_OK;
}

static nib_status expand_columns(struct worker *worker, struct piece *piece) {
    const struct output *output = piece->subject;
    nib_dtype dtype = output->of.dtype;
    int64_t rows = output->shape[2], columns = piece->range.end - piece->range.begin;
    struct file_range place = {(piece->expert * output->shape[1] + piece->range.begin) * rows *
                                   dtype_bytes(dtype),
                               .bytes = rows * columns * dtype_bytes(dtype)};
    nib_matrix all = {nib_worker_take(worker, place.bytes), dtype, rows, columns, columns};
    nib_matrix transposed = {nib_worker_take(worker, place.bytes), dtype, columns, rows, 0};
    NEED(all.data && transposed.data);
    for (int64_t i = 0; i < output->source_count; i++) {
        const struct matrix *source = &output->sources[i];
        bool alternates = output->of.alternates;
        nib_matrix own = {matrix_at(&all, alternates ? i : i * source->rows, 0), dtype,
                          source->rows, columns, (alternates ? output->source_count : 1) * columns};
        nib_part part = nib_matrix_part(source, piece->expert, (nib_range){0, source->rows});
        part.columns = piece->range;
        TRY(read_divided(worker, &output->of, source->layer, &part, &own));
        if (piece->range.end == source->layer->columns) nib_release_part(source->layer, &part);
    }
    TRY(nib_transpose_matrix(worker->context, &all, &transposed));
    return nib_write_entry(worker, output->job, output->entry, place, transposed.data);
}

static struct output *new_output(struct job *job, const struct expansion *of) {
    struct output *output = nib_pool_take(&job->pool, 1, sizeof *output);
    if (!output) return NULL;
    *output = (struct output){job, *of, {of->matrix}, .source_count = 1};
    if (of->up) output->sources[output->source_count++] = whole_layer(of->up);
    return output;
}

static nib_status add_tensor(struct job *job, const char *name, struct output *output,
                             nib_dtype dtype, const int64_t *shape, size_t rank) {
    nib_tensor tensor = {name,
                         .dtype = name_of_dtype(dtype),
                         .bits = 8 * dtype_bytes(dtype),
                         .rank = rank,
                         .shape = shape,
                         .elements = 1};
    for (size_t axis = 0; axis < rank; axis++) tensor.elements *= shape[axis];
    tensor.bytes = tensor.elements * dtype_bytes(dtype);
    return nib_add_entry(job, tensor, &output->entry);
}

nib_status nib_add_expansion(struct job *job, const char *name, struct expansion expansion) {
    struct output *output = new_output(job, &expansion);
    NEED(output);
    bool transposed = expansion.transposed, is_stack = expansion.experts > 0;
    int64_t rows = output->source_count * expansion.matrix.rows;
    int64_t columns = expansion.matrix.layer->columns;
    output->shape[0] = expansion.experts;
    output->shape[1] = transposed ? columns : rows;
    output->shape[2] = transposed ? rows : columns;
    TRY(add_tensor(job, name, output, expansion.dtype, output->shape + !is_stack, 2 + is_stack));

    struct piece piece = {transposed ? expand_columns : expand_rows, output,
                          .bytes = rows * columns * dtype_bytes(expansion.dtype)};
    int64_t step =
        round_up(divide_up(PIECE_WEIGHTS, output->shape[2]), transposed ? COLUMN_STEP : 64);
    for (; piece.expert < larger(expansion.experts, 1); piece.expert++)
        TRY(nib_add_pieces(&job->pool, &job->pieces, piece,
                           transposed ? columns : expansion.matrix.rows, step));
    return NIB_OK;
}

// ---- Biases ----------------------------------------------------------------------------------

static const nib_tensor *bias_of(const nib_layer *stack, int64_t expert) {
    return (stack->members ? stack->members[expert] : stack)->extras[NIB_BIAS];
}

static nib_status stack_bias(struct worker *worker, struct piece *piece) {
    const struct output *output = piece->subject;
    nib_dtype dtype = output->of.dtype;
    int64_t rows = output->of.matrix.rows, count = output->source_count;
    int64_t bytes = count * rows * dtype_bytes(dtype);
    nib_matrix all = {nib_worker_take(worker, bytes), dtype, count * rows, 1, 1};
    NEED(all.data);
    for (int64_t i = 0; i < count; i++) {
        const nib_layer *stack = output->sources[i].layer;
        const nib_tensor *bias = bias_of(stack, piece->expert);
        if (!bias || bias->elements != (stack->members ? 1 : stack->experts) * rows)
            return FAIL_IN(worker->context, stack->name, NIB_BAD_FILE,
                           "an expert's bias is missing, or of another length");
        nib_matrix stored;
        TRY(nib_tensor_matrix(worker->context, bias, &stored));
        stored.stride = rows;
        stored = (nib_matrix){matrix_at(&stored, stack->members ? 0 : piece->expert, 0),
                              stored.dtype, rows, 1, 1};
        bool alternates = output->of.alternates;
        TRY(nib_convert_matrix(worker->context, &stored,
                               &(nib_matrix){matrix_at(&all, alternates ? i : i * rows, 0), dtype,
                                             rows, 1, alternates ? count : 1}));
    }
    return nib_write_entry(worker, output->job, output->entry,
                           (struct file_range){piece->expert * bytes, .bytes = bytes}, all.data);
}

nib_status nib_add_stacked_bias(struct job *job, const char *name, struct expansion expansion) {
    const nib_tensor *first = bias_of(expansion.matrix.layer, 0);
    if (!first && expansion.up) first = bias_of(expansion.up, 0);
    if (!first) return NIB_OK;
    nib_matrix stored;
    TRY(nib_tensor_matrix(job->context, first, &stored));
    expansion.dtype = stored.dtype;
    struct output *output = new_output(job, &expansion);
    NEED(output);
    output->shape[0] = expansion.experts;
    output->shape[1] = output->source_count * expansion.matrix.rows;
    TRY(add_tensor(job, name, output, stored.dtype, output->shape, 2));
    struct piece piece = {stack_bias, output,
                          .bytes = output->shape[1] * dtype_bytes(stored.dtype)};
    for (; piece.expert < expansion.experts; piece.expert++)
        TRY(nib_add_pieces(&job->pool, &job->pieces, piece, 1, 1));
    return NIB_OK;
}
