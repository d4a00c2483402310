#include "rewrite/loaders.h"

#include "model/read.h"
#include "rewrite/choice.h"

bool nib_is_mixed(const struct job *job) {
    const char *format = NULL;
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        if (nib_is_single_expert(target->source.name) && !nib_must_split(job->checkpoint)) continue;
        if (format && !same(format, target->stored.format)) return true;
        format = target->stored.format;
    }
    return false;
}

bool nib_lacks_tokens(const struct job *job) {
    return job->config->architecture && !strstr(job->config->text, "vocab_size\"");
}

// Whether it leaves a linear layer float that could have been quantized.
static bool is_partial(const struct job *job) {
    for (size_t i = 0; i < job->floats.count; i++) {
        const nib_layer *layer = nib_checkpoint_layer(job->checkpoint, float_at(job, i));
        if (layer && !layer->experts && same(layer->convention, "float") &&
            !nib_why_float(job->checkpoint, layer))
            return true;
    }
    return false;
}

const struct failure *nib_failure_of(const struct job *job, const struct failure *failures,
                                     size_t count, bool is_mixed) {
    for (const struct failure *failure = failures; failure < failures + count; failure++)
        if ((is_model(job->checkpoint, failure->models) ||
             (job->text_type && is_among(job->text_type, failure->models))) &&
            is_among(job->convention, failure->conventions) &&
            (failure->when != WHEN_MIXED || is_mixed) &&
            (failure->when != WHEN_PARTIAL || is_partial(job)))
            return failure;
    return NULL;
}

nib_status nib_check_failures(const struct job *job, const struct failure *failures, size_t count,
                              const char *loader) {
    static const char *const WHEN[] = {"", " with layers in several formats",
                                       " with some linear layers left float"};
    const struct failure *failure = nib_failure_of(job, failures, count, nib_is_mixed(job));
    if (!failure) return NIB_OK;
    return REFUSE(job, job->input, "%s cannot load this type of model in %s%s", loader,
                  job->convention, WHEN[failure->when]);
}

const char *nib_why_float_in_loaders(const struct job *job, const nib_layer *layer) {
    const char *reason =
        is_for(job, "transformers") ? nib_why_float_in_transformers(job, layer) : NULL;
    return reason || !is_for(job, "vllm") ? reason : nib_why_float_in_vllm(job, layer);
}

// Ends a refusal with the other loader if that would take the output, or else with neither.
static nib_status add_way_out(struct job *job, bool by_transformers) {
    const char *cause = nib_pool_print(&job->pool, "%s", job->context->message);
    NEED(cause);
    nib_status other = by_transformers ? nib_suit_vllm(job) : nib_suit_transformers(job);
    if (other != NIB_OK && other != NIB_UNSUPPORTED) return other;
    bool has_it = by_transformers ? !nib_lacks_tokens(job) : !same(job->convention, "modelopt");
    const char *way_out = other != NIB_OK || !has_it ? "nibblas writes it for nibblas"
                          : by_transformers ? "vllm writes it for vLLM and nibblas"
                                            : "transformers writes it for transformers and nibblas";
    return FAIL(job->context, NIB_UNSUPPORTED, "%s. --loader %s alone", cause, way_out);
}

static nib_status suit(struct job *job) {
    if (!job->targets.count) return NIB_OK;
    nib_status status = is_for(job, "transformers") ? nib_suit_transformers(job) : NIB_OK;
    if (status == NIB_UNSUPPORTED) return add_way_out(job, true);
    if (status == NIB_OK && is_for(job, "vllm")) status = nib_suit_vllm(job);
    return status == NIB_UNSUPPORTED ? add_way_out(job, false) : status;
}

// Describes a layer that is copied as the target that would give it.
static nib_status add_copied(struct job *job, const nib_layer *layer) {
    if (same(layer->convention, "float")) {
        if (!layer->experts) NEED(APPEND(&job->pool, &job->floats, const char *, layer->name));
        return NIB_OK;
    }
    struct target *target = nib_pool_take(&job->pool, 1, sizeof *target);
    NEED(target && APPEND(&job->pool, &job->targets, struct target *, target));
    target->source = whole_layer(layer);
    target->stored = (nib_stored){.rows = layer->rows, .columns = layer->columns};
    (void)snprintf(target->stored.format, sizeof target->stored.format, "%s", layer->format);
    nib_part row = nib_matrix_part(&target->source, 0, (nib_range){0, 1});
    TRY(nib_peek(job->context, layer, &row, &target->stored.act_order, &(float){0}));
    return nib_format_describe(job->context, layer->format, &target->format);
}

// A copy keeps its config, so it is only judged, on a plan that is then thrown away.
static nib_status judge_copy(const struct job *job, struct job *trial) {
    NEED(trial->report);
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        if (!layer->members) TRY(add_copied(trial, layer));
    }
    return suit(trial);
}

nib_status nib_suit_loaders(struct job *job) {
    if (!is_for(job, "transformers") && !is_for(job, "vllm")) return NIB_OK;
    if (!job->keeps_config) return suit(job);
    struct job trial = *job;
    trial.pool = (struct pool){0};
    trial.targets = trial.floats = (struct list){0};
    trial.report = nib_report_create();
    nib_status status = judge_copy(job, &trial);
    if (trial.report) nib_report_destroy(&trial.report->shown);
    nib_pool_release(&trial.pool);
    return status;
}
