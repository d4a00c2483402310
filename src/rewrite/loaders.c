#include "rewrite/loaders.h"

#include "rewrite/choice.h"

bool nib_is_joined(const struct job *job, const char *name) {
    return nib_is_single_expert(name) && !nib_must_split(job->checkpoint);
}

bool nib_is_mixed(const struct job *job) {
    const char *format = NULL;
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        if (nib_is_joined(job, target->source.name)) continue;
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
        const nib_layer *layer = stored_layer(job->checkpoint, float_at(job, i));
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

const char *nib_why_table_is_float(const struct job *job, const nib_layer *layer) {
    // Each type of model has code of its own for these two, so only those that are tested count.
    static const char TESTED[] = "deepseek_v3 gemma3_text glm4 glm4_moe granite llama mistral "
                                 "mixtral olmo2 phi3 qwen2 qwen3 qwen3_5_text qwen3_moe";
    static const char FLOAT_EMBEDDINGS_IN_VLLM[] = "glm4* granite mistral mixtral qwen3_5*";
    bool is_head = layer->role == NIB_LAYER_HEAD;
    if (is_head && !job->has_own_head)
        return "the config does not set tie_word_embeddings to false";
    if (is_only_for(job, "nibblas")) return NULL;
    if (!is_model(job->checkpoint, TESTED))
        return "other loaders are not known to take it quantized in this type of model; --loader "
               "nibblas does";
    if (is_head) return NULL;
    if (is_for(job, "vllm") &&
        (!job->has_own_head || is_model(job->checkpoint, FLOAT_EMBEDDINGS_IN_VLLM)))
        return "vLLM takes this model's embedding only as floats; try --loader transformers or "
               "nibblas";
    return is_for(job, "transformers") && has_budget(job)
               ? "transformers takes a quantized embedding only if all layers have its format"
               : NULL;
}

bool nib_loaders_run(const struct job *job, const struct matrix *matrix, const char *format) {
    return (!is_for(job, "transformers") || nib_transformers_runs(job, matrix, format)) &&
           (!is_for(job, "vllm") || nib_vllm_runs(matrix, format));
}

bool nib_loaders_mix(const struct job *job) {
    return (!is_for(job, "transformers") || nib_transformers_mixes(job)) &&
           (!is_for(job, "vllm") || nib_vllm_mixes(job));
}

enum sharing nib_scheme_of(const struct job *job, const char *name, bool mixes) {
    if (nib_is_joined(job, name)) return is_for(job, "transformers") ? EXPERTS_SCHEME : OWN_SCHEME;
    return mixes ? OWN_SCHEME : COMMON_SCHEME;
}

// Ends a refusal with the other loader if that would take the output, or else with neither.
static nib_status add_way_out(struct job *job, bool by_transformers) {
    const char *cause = nib_pool_print(&job->pool, "%s", job->context->message);
    NEED(cause);
    job->options.loader = by_transformers ? "vllm" : "transformers";
    nib_status other = by_transformers ? nib_suit_vllm(job) : nib_suit_transformers(job);
    if (other != NIB_OK && other != NIB_UNSUPPORTED) return other;
    bool has_it = other == NIB_OK && !(by_transformers && nib_lacks_tokens(job));
    const char *way_out = !has_it           ? "nibblas writes it for nibblas"
                          : by_transformers ? "vllm writes it for vLLM and nibblas"
                                            : "transformers writes it for transformers and nibblas";
    return FAIL(job->context, NIB_UNSUPPORTED, "%s. --loader %s alone", cause, way_out);
}

nib_status nib_suit_loaders(struct job *job) {
    if (!job->targets.count) return NIB_OK;
    nib_status status = is_for(job, "transformers") ? nib_suit_transformers(job) : NIB_OK;
    if (status == NIB_UNSUPPORTED) return add_way_out(job, true);
    if (status == NIB_OK && is_for(job, "vllm")) status = nib_suit_vllm(job);
    return status == NIB_UNSUPPORTED ? add_way_out(job, false) : status;
}
