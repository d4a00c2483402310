#include "conventions/names.h"
#include "format/format.h"
#include "rewrite/choice.h"
#include "rewrite/expand.h"
#include "rewrite/loaders.h"
#include "rewrite/measure.h"
#include "rewrite/parts.h"
#include "runtime/numbers.h"

#include <stdatomic.h>

enum {
    PIECE_WEIGHTS = 1 << 20,
    BATCH_BYTES = 16 << 20,    // per thread: read twice in a row, for a scale that spans pieces
    MOST_KEPT_BYTES = 64 << 20 // of one matrix, mapped between those two reads
};

struct quantizing {
    struct target target;
    const char *format; // the target's may repeat its scales
    nib_rounding rounding;
    _Atomic int32_t *largest; // the bits of the largest magnitude under its scale, or NULL
};

static nib_status read_piece(struct worker *worker, const struct piece *piece, nib_part *part,
                             nib_matrix *floats) {
    const struct matrix *source = &((const struct quantizing *)piece->subject)->target.source;
    *part = nib_matrix_part(source, piece->expert, piece->range);
    return nib_part_floats(worker, source->layer, part, float_dtype(source->layer), floats);
}

static bool is_finite(int32_t magnitude_bits) { return magnitude_bits < 0x7F800000; }

static nib_status refuse_values(struct worker *worker, const struct target *target,
                                const nib_matrix *floats) {
    return FAIL_IN(worker->context, target->source.name, NIB_BAD_FILE, "%s",
                   is_finite(nib_largest_magnitude(worker->context, floats))
                       ? "the weights are so large that their scales overflow"
                       : "the weights hold NaN or infinity");
}

static nib_status find_largest(struct worker *worker, struct piece *piece) {
    const struct quantizing *quantizing = piece->subject;
    const struct matrix *source = &quantizing->target.source;
    nib_part part;
    nib_matrix floats;
    TRY(read_piece(worker, piece, &part, &floats));
    int32_t found = nib_largest_magnitude(worker->context, &floats), known = *quantizing->largest;
    if (!is_finite(found)) return refuse_values(worker, &quantizing->target, &floats);
    while (found > known && !atomic_compare_exchange_weak(quantizing->largest, &known, found)) {
    }
    if (source->rows * floats.columns * dtype_bytes(floats.dtype) > MOST_KEPT_BYTES)
        forget_part(source->layer, &part);
    return NIB_OK;
}

static nib_status take_planes(struct worker *worker, nib_quantized *quantized) {
    nib_plane_sizes sizes;
    TRY(nib_quantized_sizes(worker->context, quantized, &sizes));
    void *memory = nib_worker_take(worker, (int64_t)sizes.placed_bytes);
    NEED(memory);
    return nib_quantized_place(worker->context, quantized, memory, sizes.placed_bytes);
}

static nib_status quantize_piece(struct worker *worker, struct piece *piece) {
    const struct quantizing *quantizing = piece->subject;
    const struct target *target = &quantizing->target;
    nib_part part;
    nib_matrix floats;
    TRY(read_piece(worker, piece, &part, &floats));

    float largest = 0;
    nib_quantized quantized = {quantizing->format, floats.rows, floats.columns,
                               .scale_dtype = floats.dtype};
    TRY(take_planes(worker, &quantized));
    nib_quantize_options options = {.size = sizeof options, .rounding = quantizing->rounding};
    if (quantizing->largest) {
        memcpy(&largest, &(int32_t){*quantizing->largest}, sizeof largest);
        options.largest = &largest;
    }
    TRY(nib_layer_quantize(worker->context, target->source.layer, &floats, &quantized, &options));

    int64_t bad_scales = 0;
    TRY(nib_count_bad_scales(worker->context, &quantized, &bad_scales));
    if (bad_scales) return refuse_values(worker, target, &floats);
    TRY(nib_estimate_error(worker, &floats, &quantized, &piece->energy));
    forget_part(target->source.layer, &part);
    return nib_write_rows(worker, target, piece, &quantized);
}

// ---- Planning --------------------------------------------------------------------------------

// Lets the library refuse a format or a rounding before anything is written.
static nib_status try_format(struct job *job, const char *format, nib_rounding *rounding) {
    const char *name = job->options.rounding ? job->options.rounding : "search";
    TRY(nib_rounding_from_name(job->context, name, rounding));
    nib_format described;
    TRY(nib_format_describe(job->context, format, &described));
    if (described.scale == NIB_SCALE_NONE || described.zero == NIB_ZERO_OFFSET)
        return FAIL(job->context, NIB_UNSUPPORTED,
                    "compressed-tensors has no quantized format like %s", format);
    nib_quantized one = {format, .rows = 1, .columns = 1};
    TRY(nib_quantized_allocate(job->context, &one));
    nib_status status =
        nib_quantize(job->context, &(nib_matrix){&(float){1}, NIB_F32, 1, 1, 0}, &one,
                     &(nib_quantize_options){sizeof(nib_quantize_options), .rounding = *rounding});
    nib_quantized_release(job->context, &one);
    return status;
}

// Float scales take the model's dtype, since loaders would round them to it.
static nib_status add_targets(struct job *job, const char *format, nib_rounding rounding,
                              const struct choice *choices, size_t count) {
    nib_format described;
    TRY(nib_format_describe(job->context, format, &described));
    _Atomic int32_t *largest = NULL;
    for (size_t i = 0; i < count; i++) {
        if (choices[i].reason) continue;
        const struct matrix *matrix = &choices[i].matrix;
        struct quantizing *quantizing = nib_pool_take(&job->pool, 1, sizeof *quantizing);
        NEED(quantizing);
        struct target *target = &quantizing->target;
        target->source = *matrix;
        target->stored = (nib_stored){
            job->convention, .experts = is_whole_stack(matrix) ? matrix->layer->experts : 0,
            .rows = matrix->rows, .columns = matrix->layer->columns,
            .scale_dtype = float_dtype(matrix->layer)};
        (void)snprintf(target->stored.format, sizeof target->stored.format, "%s", format);
        nib_widen_for_vllm(job, target);
        TRY(nib_blame_on(job->context, matrix->name,
                         nib_stored_plan(job->context, &target->stored)));
        TRY(nib_add_target(job, target));

        bool is_global = target->format.has_global_scale;
        bool shares = is_global && i > 0 && same(choices[i].fusion, choices[i - 1].fusion);
        if (!shares && is_scaled_whole(&described))
            NEED(largest = nib_pool_take(&job->pool, 1, sizeof *largest));
        quantizing->format = format;
        quantizing->rounding = rounding;
        quantizing->largest = largest;
    }
    return NIB_OK;
}

static int64_t source_bytes(const struct quantizing *quantizing) {
    const struct matrix *source = &quantizing->target.source;
    return source->rows * source->layer->columns * dtype_bytes(float_dtype(source->layer));
}

static nib_status add_pass(struct job *job, struct quantizing *const *batch, size_t count,
                           struct piece piece) {
    for (size_t i = 0; i < count; i++) {
        struct target *target = &batch[i]->target;
        piece.subject = batch[i];
        piece.bytes = source_bytes(batch[i]) / (batch[i]->largest ? 2 : 1);
        piece.sum = &target->energy;
        int64_t step = nib_rows_for(PIECE_WEIGHTS, target->stored.columns, &target->format);
        for (piece.expert = 0; piece.expert < larger(target->stored.experts, 1); piece.expert++)
            TRY(nib_add_pieces(&job->pool, &job->pieces, piece, target->stored.rows, step));
        piece.waits = false;
    }
    return NIB_OK;
}

static nib_status add_work(struct job *job) {
    struct quantizing *const *all = (struct quantizing **)job->targets.items;
    size_t count = job->targets.count;
    if (!all[0]->largest) return add_pass(job, all, count, (struct piece){.run = quantize_piece});
    for (size_t first = 0, end = 0; first < count; first = end) {
        int64_t room = (int64_t)BATCH_BYTES * nib_threads(job->context);
        while (end < count && (room > 0 || all[end]->largest == all[end - 1]->largest))
            room -= source_bytes(all[end++]);
        TRY(add_pass(job, all + first, end - first, (struct piece){.run = find_largest}));
        TRY(add_pass(job, all + first, end - first, (struct piece){quantize_piece, .waits = true}));
    }
    return NIB_OK;
}

static nib_status keep_float(struct job *job, const struct choice *choice) {
    const struct matrix *matrix = &choice->matrix;
    const nib_layer *layer = matrix->layer;
    if (matrix->name != layer->name && nib_must_split(job->checkpoint)) {
        nib_layer expert = {matrix->name, layer->convention, layer->format, .rows = matrix->rows,
                            .columns = layer->columns};
        expert.bytes = layer->bytes / layer->experts / layer->rows * matrix->rows;
        TRY(nib_add_expansion(job, nib_pool_print(&job->pool, "%s.weight", matrix->name),
                              (struct expansion){*matrix, .dtype = float_dtype(layer)}));
        return nib_add_float(job, &expert, choice->reason);
    }
    if (matrix->expert || matrix->first_row) return NIB_OK; // the stack stays whole
    TRY(nib_add_copy(job, layer->tensors[NIB_CODES]));
    return nib_add_float(job, layer, choice->reason);
}

static nib_status refuse_model(struct job *job, const struct choice *choices, size_t count) {
    if (!count) return REFUSE(job, job->input, "it holds no matrix to quantize");
    const struct choice *example = choices; // best one that a user would expect to be quantized
    for (size_t i = 0; i < count && is_among(example->reason, "an?* a?router fused* *matrix"); i++)
        example = &choices[i];
    return REFUSE(job, job->input, "no layer can be quantized; for example, " QUOTED ": %s",
                  example->matrix.name, example->reason);
}

static nib_status plan_quantizing(struct job *job, const char *format) {
    nib_rounding rounding = NIB_ROUNDING_DEFAULT;
    TRY(try_format(job, format, &rounding));
    struct list listed = {0};
    TRY(nib_choose_matrices(job, format, &listed));
    const struct choice *choices = listed.items;
    TRY(add_targets(job, format, rounding, choices, listed.count));
    if (!job->targets.count) return refuse_model(job, choices, listed.count);
    TRY(add_work(job));

    for (size_t i = 0; i < listed.count; i++)
        if (choices[i].reason) TRY(keep_float(job, &choices[i]));
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(job->checkpoint, i);
        if (!nib_is_weight(tensor)) TRY(nib_add_copy(job, tensor));
    }
    return NIB_OK;
}

nib_status nib_quantize_checkpoint(nib_context *context, const char *input, const char *output,
                                   const char *format, const nib_rewrite_options *options,
                                   nib_report **report) {
    return nib_rewrite(context, input, output, plan_quantizing, format, options, report);
}
