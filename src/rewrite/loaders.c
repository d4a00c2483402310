#include "rewrite/loaders.h"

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
                              const char *loader, const char *way_out) {
    static const char *const WHEN[] = {"", " with layers in several formats",
                                       " with some linear layers left float"};
    const struct failure *failure = nib_failure_of(job, failures, count, nib_is_mixed(job));
    if (!failure) return NIB_OK;
    return REFUSE(job, job->input, "%s cannot load this type of model in %s%s; use %s", loader,
                  job->convention, WHEN[failure->when], way_out);
}

const char *nib_why_float_in_loaders(const struct job *job, const nib_layer *layer) {
    const char *reason =
        is_for(job, "transformers") ? nib_why_float_in_transformers(job, layer) : NULL;
    return reason || !is_for(job, "vllm") ? reason : nib_why_float_in_vllm(job, layer);
}

nib_status nib_suit_loaders(struct job *job) {
    if (!job->targets.count) return NIB_OK;
    if (is_for(job, "transformers")) TRY(nib_suit_transformers(job));
    return is_for(job, "vllm") ? nib_suit_vllm(job) : NIB_OK;
}
