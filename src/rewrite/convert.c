#include "model/read.h"
#include "rewrite/activations.h"
#include "rewrite/divisors.h"
#include "rewrite/floats.h"
#include "rewrite/loaders.h"
#include "rewrite/measure.h"
#include "runtime/numbers.h"

#include <math.h>

// GPTQ and AWQ spread a piece over every line of a tensor, so theirs are larger.
enum { PIECE_WEIGHTS = 2 << 20, SPREAD_PIECE_BYTES = 8 << 20 };

static const char BAD_SCALE[] = "a scale is NaN or infinite";

static nib_status convert_piece(struct worker *worker, struct piece *piece) {
    const struct target *target = piece->subject;
    const nib_layer *layer = target->source.layer;
    nib_part part = nib_matrix_part(&target->source, 0, piece->range);
    nib_quantized rows;
    TRY(nib_worker_read(worker, layer, &part, &rows));
    rows.row_origin = 0; // a piece begins where a block does
    int64_t bad_scales = 0;
    TRY(nib_count_bad_scales(worker->context, &rows, &bad_scales));
    if (bad_scales) return FAIL_IN(worker->context, layer->name, NIB_BAD_FILE, BAD_SCALE);
    TRY(nib_write_rows(worker, target, piece, &rows));
    nib_release_part(layer, &part);
    return NIB_OK;
}

// Describes a matrix as it is in the input. A copy would not show that a global scale divides by 0.
static nib_status start_target(struct job *job, struct matrix matrix, struct target *target) {
    NEED(target);
    const nib_layer *layer = matrix.layer;
    nib_stored *stored = &target->stored;
    target->source = matrix;
    *stored = (nib_stored){job->convention, .rows = matrix.rows, .columns = layer->columns,
                           .scale_dtype = layer->scale_dtype};
    (void)snprintf(stored->format, sizeof stored->format, "%s", layer->format);
    if (!layer->tensors[NIB_G_IDX] && !layer->tensors[NIB_GLOBAL_SCALE]) return NIB_OK;
    for (int64_t expert = is_whole_stack(&matrix) ? layer->experts : 1; expert--;) {
        float scale = 0;
        nib_part row = nib_matrix_part(&matrix, expert, (nib_range){0, 1});
        TRY(nib_peek(job->context, layer, &row, &stored->act_order, &scale));
        if (!isfinite(scale)) return FAIL_IN(job->context, layer->name, NIB_BAD_FILE, BAD_SCALE);
    }
    return NIB_OK;
}

static nib_status add_matrix(struct job *job, const struct matrix *matrix,
                             const struct declared *declared) {
    const nib_layer *layer = matrix->layer;
    struct target *target = nib_pool_take(&job->pool, 1, sizeof *target);
    TRY(start_target(job, *matrix, target));
    nib_stored *stored = &target->stored;
    TRY(nib_carry_input_scale(job, target, declared));
    TRY(nib_add_target(job, target));
    if (matrix->first_row % larger(target->format.block_rows, 1))
        return REFUSE(job, layer->name, "a block of scales spans the gate and the up projection");

    bool is_spread = has_outputs_last(job->convention) || has_outputs_last(layer->convention);
    int64_t weights = is_spread ? SPREAD_PIECE_BYTES * 8 / target->format.bits : PIECE_WEIGHTS;
    struct piece piece = {convert_piece, target, .bytes = stored->tensors[NIB_CODES].bytes};
    return nib_add_pieces(&job->pool, &job->pieces, piece, matrix->rows,
                          nib_rows_for(weights, layer->columns, &target->format));
}

// Why the target's loaders take this layer only as floats, or NULL.
static const char *why_expanded(const struct job *job, const nib_layer *layer) {
    const struct traits *traits = nib_traits_of(job->convention);
    if (layer->role == NIB_LAYER_EMBEDDING) return "an embedding";
    if (nib_is_conv1d(job->checkpoint, layer) && !traits->holds_conv1d)
        return "a transposed Conv1D, which only gptq can hold";
    if (is_only_for(job, "nibblas")) return NULL;
    if (layer->role == NIB_LAYER_ROUTER) return "a router";
    if ((layer->role == NIB_LAYER_HEAD || layer->in_draft) && traits->needs_float_head)
        return "an output head";
    return nib_why_float_in_loaders(job, layer);
}

static nib_status convert_layer(struct job *job, const nib_layer *layer,
                                const struct declared *declared) {
    if (layer->experts && !nib_can_split(job->checkpoint, layer, is_for(job, "transformers")))
        return REFUSE(job, layer->name,
                      "loaders of %s do not read this model's stacked experts; bf16 can hold them",
                      job->convention);
    const char *reason = layer->experts ? NULL : why_expanded(job, layer);
    if (reason) return nib_expand_layer(job, layer, reason);
    struct list matrices = {0};
    TRY(nib_list_matrices(&job->pool, job->checkpoint, layer, &matrices));
    for (size_t i = 0; i < matrices.count; i++)
        TRY(add_matrix(job, (struct matrix *)matrices.items + i, declared));
    return NIB_OK;
}

static nib_status add_layers(struct job *job, const struct declared *declared) {
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        if (nib_is_restacked(job, layer)) {
            if (!layer->stack) TRY(nib_restack(job, layer));
        } else if (layer->members) {
            continue;
        } else if (job->keeps_config || same(layer->convention, "float")) {
            TRY(nib_add_float(job, layer, NULL));
        } else if (same(job->convention, "float")) {
            TRY(nib_expand_layer(job, layer, NULL));
        } else {
            TRY(convert_layer(job, layer, declared));
        }
    }
    return NIB_OK;
}

static nib_status add_other_tensors(struct job *job, const struct declared *declared,
                                    bool *drops_scales) {
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->checkpoint); i++) {
        const nib_tensor *tensor = nib_checkpoint_tensor_at(job->checkpoint, i);
        const nib_layer *layer = tensor->layer;
        bool is_weight = layer && nib_is_weight(tensor);
        if (layer && (is_weight || tensor == layer->extras[NIB_BIAS]) &&
            nib_is_restacked(job, layer))
            continue;
        if (nib_is_activation_divisor(tensor)) continue;
        if (is_weight ? same(layer->convention, "float")
                      : !nib_is_activation_tensor(tensor, declared))
            TRY(nib_add_copy(job, tensor));
        else if (!is_weight && same(job->convention, "float"))
            *drops_scales = true;
        else if (!is_weight)
            TRY(nib_carry_tensor(job, tensor, declared));
    }
    return NIB_OK;
}

static nib_status note_activations(struct job *job, const struct declared *declared,
                                   bool drops_scales) {
    bool quantizes = false;
    for (size_t i = 0; i < job->targets.count; i++)
        quantizes |= target_at(job, i)->activations != ACTIVATIONS_FLOAT;
    const char *note = NULL;
    if (drops_scales)
        note =
            "activation and KV-cache scales were left out, since a float model has no use for them";
    else if (declared->activations && !quantizes)
        note = "the input has activations quantized on the fly; the output leaves them float";
    else if (!declared->activations && quantizes)
        note = "ModelOpt has no weight-only form of this format: engines will quantize activations";
    if (note) TRY(nib_report_note(job->report, NULL, note));
    if (!declared->kv_cache || job->has_kv_scales || drops_scales) return NIB_OK;
    return nib_report_note(job->report, NULL,
                           "the input asks for a quantized KV cache without storing scales; the "
                           "output does not");
}

static nib_status plan_anew(struct job *job) {
    struct declared declared;
    bool drops_scales = false;
    TRY(nib_read_declared(job->config, &declared));
    TRY(add_layers(job, &declared));
    if (!job->targets.count && !same(job->convention, "float"))
        return REFUSE(job, job->input, "none of its layers is quantized");
    TRY(add_other_tensors(job, &declared, &drops_scales));
    TRY(nib_add_divisors(job));
    return note_activations(job, &declared, drops_scales);
}

// Lists a layer of a copy for the loaders to judge.
static nib_status list_layer(struct job *job, const nib_layer *layer) {
    if (same(layer->convention, "float")) {
        NEED(layer->experts || APPEND(&job->pool, &job->floats, const char *, layer->name));
        return NIB_OK;
    }
    struct target *target = nib_pool_take(&job->pool, 1, sizeof *target);
    TRY(start_target(job, whole_layer(layer), target));
    NEED(APPEND(&job->pool, &job->targets, struct target *, target));
    return nib_format_describe(job->context, layer->format, &target->format);
}

// A copy keeps its config, so what the loaders would adjust is thrown away with the trial.
static nib_status judge_copy(struct job trial) {
    trial.pool = (struct pool){0};
    NEED(trial.report = nib_report_create());
    nib_status status = NIB_OK;
    for (size_t i = 0; i < nib_checkpoint_layer_count(trial.checkpoint) && status == NIB_OK; i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(trial.checkpoint, i);
        if (!layer->members) status = list_layer(&trial, layer);
    }
    if (status == NIB_OK) status = nib_suit_loaders(&trial);
    nib_report_destroy(&trial.report->shown);
    nib_pool_release(&trial.pool);
    return status;
}

// What its loaders cannot read is written anew. If that cannot be done, their refusal stands.
static nib_status copy_or_repair(struct job *job) {
    nib_status status = judge_copy(*job);
    if (status == NIB_UNSUPPORTED) {
        const char *refusal = nib_pool_copy(&job->pool, job->context->message);
        NEED(refusal);
        status = plan_anew(job);
        return status == NIB_UNSUPPORTED ? FAIL(job->context, status, "%s", refusal) : status;
    }
    TRY(status);
    job->keeps_config = true;
    for (size_t i = 0; i < nib_checkpoint_tensor_count(job->checkpoint); i++)
        TRY(nib_add_copy(job, nib_checkpoint_tensor_at(job->checkpoint, i)));
    return add_layers(job, NULL);
}

static const char *convention_for(const nib_checkpoint *checkpoint, const struct traits *to) {
    for (size_t i = 0; to->for_zero_points && i < nib_checkpoint_layer_count(checkpoint); i++)
        if (is_among(nib_checkpoint_layer_at(checkpoint, i)->format, "uint*"))
            return to->for_zero_points->name;
    return to->name;
}

static nib_status plan_converting(struct job *job, const char *target) {
    REQUIRE(job->context, target, "the target is null");
    const struct traits *from = nib_traits_of(job->config->convention);
    const struct traits *to = nib_traits_of(target);
    if (job->config->is_gguf)
        return REFUSE(job, job->input,
                      "it is GGUF, whose names and settings no other convention has: start from "
                      "the model's safetensors release, or use quantize on a float GGUF file");
    REQUIRE(job->context, to->target && same(to->target, target),
            "unknown target \"%.64s\": expected gptq, awq, compressed-tensors, modelopt or bf16",
            target);
    TRY(nib_refuse_quantizing_options(job));
    if (same(from->name, "float"))
        return REFUSE(job, job->input, "it is not quantized, so there is nothing to convert");
    if (from == &nib_bitsandbytes_traits && to != &nib_float_traits)
        return REFUSE(job, job->input, "%s has no format with bitsandbytes' values; try bf16",
                      target);
    if (job->config->altered) return REFUSE(job, job->input, "%s", job->config->altered);
    bool has_one_loader = is_only_for(job, "transformers") || is_only_for(job, "vllm");
    bool is_own =
        (from == to || from == to->for_zero_points) && !(to->loaders_differ && has_one_loader);
    job->convention = is_own ? from->name : convention_for(job->checkpoint, to);
    return is_own && !job->config->dialect ? copy_or_repair(job) : plan_anew(job);
}

nib_status nib_convert_checkpoint(nib_context *context, const char *input, const char *output,
                                  const char *target, const nib_rewrite_options *options,
                                  nib_report **report) {
    return nib_rewrite(context, input, output, plan_converting, target, options, report);
}
