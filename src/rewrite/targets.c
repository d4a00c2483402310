#include "rewrite/targets.h"

#include "container/gguf.h"
#include "format/format.h"
#include "rewrite/expand.h"
#include "rewrite/gguf.h"
#include "rewrite/measure.h"
#include "rewrite/recipes.h"
#include "rewrite/supplies.h"
#include "runtime/numbers.h"

enum {
    PIECE_WEIGHTS = 1 << 20,
    BATCH_BYTES = 16 << 20, // per thread: read twice in a row, for a scale that spans pieces
};

struct quantizing {
    struct target target;
    const struct choice *choice;
    struct quantizer quantizer; // the target's format may repeat its scales
    largest_bits *largest;      // under its scale, which its fused set may share
    bool is_given;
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
    return nib_scan_band(worker->context, &quantizing->quantizer, &rows, quantizing->largest);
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

static nib_status take_given(struct worker *worker, const struct target *target,
                             const struct selection *rows) {
    struct band *band = &worker->band;
    int64_t bad_scales = 0;
    TRY(nib_view_given(worker->context, target->job, rows->layer, &rows->part, &band->quantized));
    TRY(nib_count_bad_scales(worker->context, &band->quantized, &bad_scales));
    if (bad_scales)
        return FAIL_IN(worker->context, target->source.name, NIB_INVALID_ARGUMENT,
                       "it is given with a scale that is NaN or infinite");
    return nib_view_floats(worker->context, rows, &band->transposed, &band->floats);
}

static nib_status quantize_piece(struct worker *worker, struct piece *piece) {
    const struct quantizing *quantizing = piece->subject;
    const struct target *target = &quantizing->target;
    struct band *band = &worker->band;
    struct selection rows;
    TRY(select_piece(worker, piece, &rows));
    if (quantizing->is_given) {
        TRY(take_given(worker, target, &rows));
    } else {
        TRY(nib_quantize_band(worker->context, &quantizing->quantizer, &rows, *quantizing->largest,
                              band));
        TRY(check_scales(worker, quantizing));
    }
    TRY(nib_estimate_error(worker, &band->floats, &band->quantized, &piece->energy));
    nib_release_part(rows.layer, &rows.part);
    return (target->job->config->is_gguf ? nib_write_gguf_rows
                                         : nib_write_rows)(worker, target, piece, &band->quantized);
}

// ---- Targets ---------------------------------------------------------------------------------

// Float scales take the model's dtype, since loaders would round them to it.
struct target nib_target_of(const struct job *job, const struct matrix *matrix,
                            const char *format) {
    struct target target = {.source = *matrix};
    target.stored = (nib_stored){job->convention,
                                 .experts = is_whole_stack(matrix) ? matrix->layer->experts : 0,
                                 .rows = matrix->rows, .columns = matrix->layer->columns,
                                 .scale_dtype = float_dtype(matrix->layer)};
    (void)snprintf(target.stored.format, sizeof target.stored.format, "%s", format);
    return target;
}

static struct quantizing *quantizing_at(const struct job *job, size_t index) {
    return (struct quantizing *)target_at(job, index);
}

// A global scale spans a fused set. One that is rounded here cannot take that of a given layer.
static nib_status share_scale(struct job *job, struct quantizing *own) {
    const struct quantizing *last =
        job->targets.count ? quantizing_at(job, job->targets.count - 1) : NULL;
    if (!last || !own->quantizer.format.has_global_scale ||
        !same(own->choice->fusion, last->choice->fusion)) {
        NEED(own->largest = nib_pool_take(&job->pool, 1, sizeof *own->largest));
        return NIB_OK;
    }
    own->largest = last->largest;
    if (own->is_given == last->is_given) return NIB_OK;
    return REFUSE(job, own->target.source.name,
                  "it shares a global scale with " QUOTED ", so give both layers or neither",
                  last->target.source.name);
}

static nib_status add_target(struct job *job, const struct choice *choice) {
    struct quantizing *own = nib_pool_take(&job->pool, 1, sizeof *own);
    NEED(own);
    const nib_layer *layer = choice->matrix.layer;
    const nib_quantized *given = nib_given_for(job, layer);
    *own = (struct quantizing){nib_target_of(job, &choice->matrix, choice->format),
                               choice,
                               {choice->format, .rounding = job->rounding},
                               .is_given = given != NULL};
    own->target.stored.act_order = given && given->g_idx;
    TRY(nib_format_describe(job->context, choice->format, &own->quantizer.format));
    TRY(nib_importance_for(job, layer, &own->quantizer.importance));
    TRY(share_scale(job, own));
    return nib_add_target(job, &own->target);
}

nib_status nib_report_plan(struct job *job) {
    for (size_t i = 0, set = 0; i < job->targets.count; i++) {
        const struct choice *choice = quantizing_at(job, i)->choice;
        const nib_layer *layer = input_layer(choice);
        set += i && !same(choice->fusion, quantizing_at(job, i - 1)->choice->fusion);
        TRY(nib_report_planned(job->report,
                               (nib_planned_layer){layer->name, choice->format, layer->experts,
                                                   layer->rows, layer->columns,
                                                   bytes_of(target_at(job, i)), (int64_t)set,
                                                   float_dtype(layer)}));
    }
    return NIB_OK;
}

// ---- Work ------------------------------------------------------------------------------------

static bool is_scanned(const struct quantizing *quantizing) {
    return !quantizing->is_given && is_scaled_whole(&quantizing->quantizer.format);
}

static int64_t source_bytes(const struct quantizing *quantizing) {
    const struct matrix *source = &quantizing->target.source;
    return source->rows * source->layer->columns * dtype_bytes(float_dtype(source->layer));
}

static nib_status add_pass(struct job *job, struct quantizing *const *batch, size_t count,
                           struct piece piece) {
    for (size_t i = 0; i < count; i++) {
        struct target *target = &batch[i]->target;
        if (piece.run == scan_piece && !is_scanned(batch[i])) continue;
        piece.subject = batch[i];
        piece.bytes = source_bytes(batch[i]) / (is_scanned(batch[i]) ? 2 : 1);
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
    bool scans = false;
    for (size_t i = 0; i < count; i++) scans |= is_scanned(all[i]);
    if (!scans) return add_pass(job, all, count, (struct piece){.run = quantize_piece});
    for (size_t first = 0, end = 0; first < count; first = end) {
        int64_t room = (int64_t)BATCH_BYTES * nib_threads(job->context);
        while (end < count && (room > 0 || all[end]->largest == all[end - 1]->largest))
            room -= source_bytes(all[end++]);
        TRY(add_pass(job, all + first, end - first, (struct piece){.run = scan_piece}));
        TRY(add_pass(job, all + first, end - first, (struct piece){quantize_piece, .waits = true}));
    }
    return NIB_OK;
}

// ---- The whole output ------------------------------------------------------------------------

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

static nib_status add_safetensors(struct job *job, const struct list *choices) {
    for (size_t i = 0; i < choices->count; i++)
        if (!choice_at(choices, i)->reason) TRY(add_target(job, choice_at(choices, i)));
    TRY(add_work(job));
    for (size_t i = 0; i < choices->count; i++)
        if (choice_at(choices, i)->reason) TRY(keep_float(job, choice_at(choices, i)));
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(job->checkpoint, i);
        if (!nib_is_weight(tensor)) TRY(nib_add_copy(job, tensor));
    }
    return NIB_OK;
}

// The output has the input's tensors, in their order.
static nib_status add_gguf(struct job *job, const struct list *choices) {
    const struct gguf *input = job->checkpoint->gguf;
    for (size_t i = 0, next = 0; i < input->tensors.count; i++) {
        const nib_tensor *tensor = gguf_tensor_at(input, i);
        if (!is_codes(tensor)) {
            TRY(nib_add_copy(job, tensor));
            continue;
        }
        const struct choice *choice = choice_at(choices, next++);
        TRY((choice->reason ? keep_float : add_target)(job, choice));
    }
    return add_work(job);
}

nib_status nib_add_choices(struct job *job, const struct list *choices) {
    return (job->config->is_gguf ? add_gguf : add_safetensors)(job, choices);
}
