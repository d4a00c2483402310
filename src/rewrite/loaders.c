#include "rewrite/loaders.h"

#include "checkpoint/names.h"

#define FOR_OTHERS "--loader vllm, which writes for vLLM and nibblas alone"

nib_status nib_choose_loaders(struct job *job) {
    const char *loader = job->options.loader;
    REQUIRE(job->context, !loader || is_among(loader, "transformers vllm nibblas"),
            "unknown loader \"%.64s\": expected transformers, vllm or nibblas", loader);
    job->for_transformers = !loader || same(loader, "transformers");
    job->for_vllm = !loader || same(loader, "vllm");
    return NIB_OK;
}

// ---- transformers ----------------------------------------------------------------------------

// It decompresses experts as it joins them into stacks, all by one scheme, and from their codes and
// scales alone. It skips the experts of a head that predicts further tokens.
static bool is_joined(const struct job *job, const char *name) {
    return nib_is_single_expert(name) && !nib_is_head(name) && !nib_must_split(job->checkpoint);
}

static const struct target *first_joined_target(const struct job *job) {
    for (size_t i = 0; i < job->targets.count; i++)
        if (is_joined(job, target_at(job, i)->source.name)) return target_at(job, i);
    return NULL;
}

static const char *first_joined_float(const struct job *job) {
    for (size_t i = 0; i < job->floats.count; i++) {
        const char *name = float_at(job, i);
        if (is_joined(job, name) && nib_checkpoint_layer(job->checkpoint, name)) return name;
    }
    return NULL;
}

bool nib_joins_only_floats(const struct job *job) {
    return first_joined_float(job) && !first_joined_target(job);
}

// Byte scales would make bf16 weights in a model of any dtype, and T5 asks for weights as it loads.
bool nib_must_expand_at_once(const struct job *job, const nib_format *format) {
    if (!job->for_transformers) return false;
    if (is_model(job->checkpoint, "*t5 switch_transformers")) return true;
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        if (nib_is_embedding(layer->name) && !same(layer->format, "bf16"))
            return format->scale != NIB_SCALE_FLOAT;
    }
    return false;
}

static const char *misreading_of(const char *format) {
    if (same(format, "nvfp4")) return "drops the global scale";
    if (same(format, "mxfp8")) return "misreads the scales";
    if (same(format, "fp8-block")) return "cannot apply the scales";
    return is_among(format, "uint*") ? "drops the zero points" : NULL;
}

static nib_status suit_transformers(struct job *job) {
    const struct target *first = first_joined_target(job);
    if (!first) return NIB_OK;
    const char *format = first->stored.format;
    bool is_quantizing = same(first->source.layer->convention, "float");
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *expert = target_at(job, i);
        if (!is_joined(job, expert->source.name)) continue;
        const char *misreading = misreading_of(expert->stored.format);
        if (misreading)
            return REFUSE(job, job->input,
                          "transformers 5.27 %s of experts in %s; use %s, or " FOR_OTHERS,
                          misreading, expert->stored.format,
                          is_quantizing ? "mxfp4, int4, int8 or fp8-channel" : "another target");
        if (!same(expert->stored.format, format))
            return REFUSE(job, expert->source.name,
                          "it is %s and other experts are %s, but transformers 5.27 reads all "
                          "experts in one format; use another target, or " FOR_OTHERS,
                          expert->stored.format, format);
    }
    const char *left = first_joined_float(job);
    if (!left || is_among(format, "fp8-*")) return NIB_OK;
    return REFUSE(job, left,
                  "it stays float, but transformers 5.27 cannot load float experts beside %s ones; "
                  "use %s, or " FOR_OTHERS,
                  format, is_quantizing ? "one format for all, or fp8-channel" : "another target");
}

// ---- vLLM ------------------------------------------------------------------------------------

// It has no weight-only product for FP8 experts, and scales their inputs as finely as the weights.
static nib_status suit_vllm(struct job *job) {
    bool quantizes_inputs = false;
    for (size_t i = 0; i < job->targets.count; i++) {
        struct target *target = target_at(job, i);
        const char *format = target->stored.format;
        if (!nib_is_single_expert(target->source.name) || !is_among(format, "fp8-*") ||
            target->activations != ACTIVATIONS_FLOAT)
            continue;
        if (same(format, "fp8-tensor"))
            return REFUSE(job, job->input,
                          "vLLM 0.36 runs experts in fp8-tensor only with calibrated input scales; "
                          "use fp8-channel, or --loader transformers, which writes for "
                          "transformers and nibblas alone");
        target->activations =
            same(format, "fp8-block") ? ACTIVATIONS_FP8_GROUP : ACTIVATIONS_FP8_TOKEN;
        quantizes_inputs = true;
    }
    if (!quantizes_inputs) return NIB_OK;
    return nib_report_note(job->report, NULL,
                           "the config has the experts' inputs quantized on the fly, since vLLM "
                           "runs FP8 experts in no other way");
}

// ---- Both ------------------------------------------------------------------------------------

nib_status nib_suit_loaders(struct job *job) {
    if (!same(job->convention, "compressed-tensors")) return NIB_OK;
    for (size_t i = 0; i < job->targets.count; i++)
        if (target_at(job, i)->stored.act_order && (job->for_transformers || job->for_vllm))
            return REFUSE(job, target_at(job, i)->source.name,
                          "it has act-order, which transformers and vLLM read only as gptq since "
                          "compressed-tensors 0.21; --loader nibblas writes it all the same, for "
                          "nibblas and older releases");
    if (job->for_transformers) TRY(suit_transformers(job));
    return job->for_vllm ? suit_vllm(job) : NIB_OK;
}
