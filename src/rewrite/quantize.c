#include "container/gguf.h"
#include "conventions/names.h"
#include "format/format.h"
#include "rewrite/choice.h"
#include "rewrite/expand.h"
#include "rewrite/gguf.h"
#include "rewrite/imatrix.h"
#include "rewrite/loaders.h"
#include "rewrite/measure.h"
#include "rewrite/recipes.h"
#include "runtime/numbers.h"

enum {
    PIECE_WEIGHTS = 1 << 20,
    BATCH_BYTES = 16 << 20, // per thread: read twice in a row, for a scale that spans pieces
};

struct quantizing {
    struct target target;
    const struct quantizer *quantizer; // the target's format may repeat its scales
    largest_bits *largest;             // under its scale, which its fused set may share
};

static nib_status select_piece(struct worker *worker, const struct piece *piece,
                               struct selection *rows) {
    const struct matrix *source = &((const struct quantizing *)piece->subject)->target.source;
    nib_part part = nib_matrix_part(source, piece->expert, piece->range);
    return nib_select(worker->context, source->layer, &part, NIB_AXES_UNKNOWN, rows);
}

static nib_status scan_piece(struct worker *worker, struct piece *piece) {
    const struct quantizing *quantizing = piece->subject;
    struct selection rows;
    TRY(select_piece(worker, piece, &rows));
    return nib_scan_band(worker->context, quantizing->quantizer, &rows, quantizing->largest);
}

// Bad weights show in the scales, which are far fewer.
static nib_status check_scales(struct worker *worker, const struct quantizing *quantizing) {
    int64_t bad_scales = 0;
    TRY(nib_count_bad_scales(worker->context, &worker->band.quantized, &bad_scales));
    if (!bad_scales) return NIB_OK;
    bool is_finite = nib_largest_magnitude(worker->context, &worker->band.floats) < INFINITE_BITS;
    return FAIL_IN(worker->context, quantizing->target.source.name, NIB_BAD_FILE, "%s",
                   is_finite ? "the weights are so large that their scales overflow" : NOT_FINITE);
}

static nib_status quantize_piece(struct worker *worker, struct piece *piece) {
    const struct quantizing *quantizing = piece->subject;
    struct band *band = &worker->band;
    struct selection rows;
    TRY(select_piece(worker, piece, &rows));
    TRY(nib_quantize_band(worker->context, quantizing->quantizer, &rows, *quantizing->largest,
                          band));
    TRY(check_scales(worker, quantizing));
    TRY(nib_estimate_error(worker, &band->floats, &band->quantized, &piece->energy));
    nib_release_part(rows.layer, &rows.part);
    const struct target *target = &quantizing->target;
    return (target->job->config->is_gguf ? nib_write_gguf_rows
                                         : nib_write_rows)(worker, target, piece, &band->quantized);
}

// ---- Planning --------------------------------------------------------------------------------

// Lets the library refuse a format or a rounding before anything is written.
static nib_status choose_quantizer(struct job *job, const char *format,
                                   struct quantizer *quantizer) {
    const char *rounding = job->options.rounding ? job->options.rounding : "search";
    quantizer->name = format;
    TRY(nib_rounding_from_name(job->context, rounding, &quantizer->rounding));
    TRY(nib_format_describe(job->context, format, &quantizer->format));
    if (!job->config->is_gguf &&
        (quantizer->format.scale == NIB_SCALE_NONE || quantizer->format.zero == NIB_ZERO_OFFSET ||
         is_odd_integer(&quantizer->format)))
        return FAIL(job->context, NIB_UNSUPPORTED,
                    "compressed-tensors has no quantized format like %s", format);
    nib_quantized one = {format, .rows = 1, .columns = 1};
    TRY(nib_quantized_allocate(job->context, &one));
    nib_status status = nib_quantize(
        job->context, &(nib_matrix){&(float){1}, NIB_F32, 1, 1, 0}, &one,
        &(nib_quantize_options){sizeof(nib_quantize_options), .rounding = quantizer->rounding});
    nib_quantized_release(job->context, &one);
    return status;
}

// Float scales take the model's dtype, since loaders would round them to it.
static nib_status add_target(struct job *job, const struct quantizer *quantizer,
                             const struct matrix *matrix, largest_bits *largest) {
    struct quantizing *quantizing = nib_pool_take(&job->pool, 1, sizeof *quantizing);
    NEED(quantizing);
    quantizing->quantizer = quantizer;
    quantizing->largest = largest;
    struct target *target = &quantizing->target;
    target->source = *matrix;
    target->stored = (nib_stored){job->convention,
                                  .experts = is_whole_stack(matrix) ? matrix->layer->experts : 0,
                                  .rows = matrix->rows, .columns = matrix->layer->columns,
                                  .scale_dtype = float_dtype(matrix->layer)};
    (void)snprintf(target->stored.format, sizeof target->stored.format, "%s", quantizer->name);
    if (job->config->is_gguf) {
        nib_plan_gguf_target(target);
    } else {
        nib_widen_for_vllm(job, target);
        TRY(nib_blame_on(job->context, matrix->name,
                         nib_stored_plan(job->context, &target->stored)));
    }
    return nib_add_target(job, target);
}

static nib_status add_targets(struct job *job, const struct quantizer *quantizer,
                              const struct choice *choices, size_t count) {
    largest_bits *largest = NULL;
    for (size_t i = 0; i < count; i++) {
        if (choices[i].reason) continue;
        if (!largest || !quantizer->format.has_global_scale ||
            !same(choices[i].fusion, choices[i - 1].fusion))
            NEED(largest = nib_pool_take(&job->pool, 1, sizeof *largest));
        TRY(add_target(job, quantizer, &choices[i].matrix, largest));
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
        piece.bytes =
            source_bytes(batch[i]) / (is_scaled_whole(&batch[i]->quantizer->format) ? 2 : 1);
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
    if (!is_scaled_whole(&all[0]->quantizer->format))
        return add_pass(job, all, count, (struct piece){.run = quantize_piece});
    for (size_t first = 0, end = 0; first < count; first = end) {
        int64_t room = (int64_t)BATCH_BYTES * nib_threads(job->context);
        while (end < count && (room > 0 || all[end]->largest == all[end - 1]->largest))
            room -= source_bytes(all[end++]);
        TRY(add_pass(job, all + first, end - first, (struct piece){.run = scan_piece}));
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

static nib_status plan_safetensors(struct job *job, const char *format) {
    const struct recipe *recipe = nib_find_recipe(format);
    if (recipe && !is_among(recipe->name, "mxfp4 *f16")) return REFUSE(job, job->input, NEEDS_GGUF);
    struct quantizer *quantizer = nib_pool_take(&job->pool, 1, sizeof *quantizer);
    NEED(quantizer);
    TRY(choose_quantizer(job, format, quantizer));
    struct list listed = {0};
    TRY(nib_choose_matrices(job, &quantizer->format, &listed));
    const struct choice *choices = listed.items;
    TRY(add_targets(job, quantizer, choices, listed.count));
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

// The output has the input's tensors, in their order.
static nib_status plan_gguf(struct job *job, const char *recipe) {
    struct list listed = {0};
    TRY(nib_choose_gguf_formats(job, recipe, &listed));
    const struct choice *choices = listed.items, *next = choices;
    const struct gguf *input = job->checkpoint->gguf;
    for (size_t i = 0; i < input->tensors.count; i++) {
        const nib_tensor *tensor = gguf_tensor_at(input, i);
        const struct choice *choice = is_codes(tensor) ? next++ : NULL;
        if (!choice || choice->reason) {
            TRY(nib_add_copy(job, tensor));
            if (choice) TRY(nib_add_float(job, tensor->layer, choice->reason));
            continue;
        }
        struct quantizer *quantizer = nib_pool_take(&job->pool, 1, sizeof *quantizer);
        largest_bits *largest = nib_pool_take(&job->pool, 1, sizeof *largest);
        NEED(quantizer && largest);
        TRY(choose_quantizer(job, choice->format, quantizer));
        if (job->imatrix) TRY(nib_find_importance(job, tensor->layer, &quantizer->importance));
        TRY(add_target(job, quantizer, &choice->matrix, largest));
    }
    if (!job->targets.count) return refuse_model(job, choices, listed.count);
    if (job->imatrix) TRY(nib_review_imatrix(job));
    return add_work(job);
}

static nib_status plan_quantizing(struct job *job, const char *format) {
    if (job->options.imatrix) TRY(nib_open_imatrix(job));
    return (job->config->is_gguf ? plan_gguf : plan_safetensors)(job, format);
}

nib_status nib_quantize_checkpoint(nib_context *context, const char *input, const char *output,
                                   const char *format, const nib_rewrite_options *options,
                                   nib_report **report) {
    return nib_rewrite(context, input, output, plan_quantizing, format, options, report);
}
