#include "rewrite/loaders.h"

#include "checkpoint/json_text.h"
#include "checkpoint/names.h"

#define FOR_OTHERS "--loader vllm, which writes for vLLM and nibblas alone"
#define FOR_TRANSFORMERS "--loader transformers, which writes for transformers and nibblas alone"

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

static const char *misreading_of(const char *format) {
    if (same(format, "nvfp4")) return "drops the global scale";
    if (same(format, "mxfp8")) return "misreads the scales";
    if (same(format, "fp8-block")) return "cannot apply the scales";
    return is_among(format, "uint*") ? "drops the zero points" : NULL;
}

static nib_status check_joined_experts(struct job *job) {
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

// It runs a model in the config's dtype, or else in that of the tensors.
static nib_status runs_in_bf16(const struct job *job, bool *is_bf16) {
    *is_bf16 = true;
    for (size_t i = 0; i < nib_checkpoint_layer_count(job->checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(job->checkpoint, i);
        if (nib_is_embedding(layer->name)) *is_bf16 &= same(layer->format, "bf16");
    }
    json_object *config = nib_json_parse_config(job->config->text ? job->config->text : "{}").value;
    NEED(config);
    json_object *dtype = json_object_object_get(config, "dtype");
    if (!dtype) dtype = json_object_object_get(config, "torch_dtype");
    if (json_object_is_type(dtype, json_type_string))
        *is_bf16 = same(json_object_get_string(dtype), "bfloat16");
    json_object_put(config);
    return NIB_OK;
}

// If it expands layers while loading, it reads all but the joined experts by one scheme.
static bool can_expand(const struct job *job) {
    const char *format = NULL;
    for (size_t i = 0; i < job->targets.count; i++) {
        const struct target *target = target_at(job, i);
        if (nib_is_single_expert(target->source.name) && !nib_must_split(job->checkpoint)) continue;
        if (format && !same(format, target->stored.format)) return false;
        format = target->stored.format;
    }
    return true;
}

// Layers that stay packed until the first pass become bf16 if they have byte scales, whatever the
// model's dtype. And T5 asks for its weights before then.
static nib_status choose_loading(struct job *job) {
    bool is_t5 = is_model(job->checkpoint, "*t5 switch_transformers");
    bool has_byte_scales = false, is_bf16 = true;
    for (size_t i = 0; i < job->targets.count; i++)
        has_byte_scales |= target_at(job, i)->format.scale != NIB_SCALE_FLOAT;
    if (has_byte_scales) TRY(runs_in_bf16(job, &is_bf16));
    if (is_bf16 && !is_t5) return NIB_OK;
    job->loading = can_expand(job) ? LOADING_EXPANDED : LOADING_AS_BF16;
    if (job->loading == LOADING_EXPANDED) return NIB_OK;
    if (is_t5)
        return REFUSE(job, job->input,
                      "transformers 5.27 cannot load a T5 in several formats; use another target, "
                      "or " FOR_OTHERS);
    return nib_report_note(job->report, NULL,
                           "the config's dtype is now bfloat16, since transformers runs this mix "
                           "of formats in no other; --loader vllm leaves it as it was");
}

static nib_status suit_transformers(struct job *job) {
    TRY(check_joined_experts(job));
    return choose_loading(job);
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
                          "use fp8-channel, or " FOR_TRANSFORMERS);
        target->activations =
            same(format, "fp8-block") ? ACTIVATIONS_FP8_GROUP : ACTIVATIONS_FP8_TOKEN;
        quantizes_inputs = true;
    }
    if (!quantizes_inputs) return NIB_OK;
    return nib_report_note(job->report, NULL,
                           "the config has the experts' inputs quantized on the fly, since vLLM "
                           "runs FP8 experts in no other way");
}

// In gpt-oss's own convention, it takes the experts of every block for quantized.
static nib_status check_gpt_oss(const struct job *job) {
    for (size_t i = 0; i < job->floats.count; i++)
        if (ends_with(float_at(job, i), ".experts"))
            return REFUSE(job, float_at(job, i),
                          "they stay float, but vLLM 0.36 cannot load float gpt-oss experts beside "
                          "mxfp4 ones; ignore all experts or none, or use " FOR_TRANSFORMERS);
    return NIB_OK;
}

// ---- Both ------------------------------------------------------------------------------------

nib_status nib_suit_loaders(struct job *job) {
    bool for_transformers = is_for(job, "transformers"), for_vllm = is_for(job, "vllm");
    if (job->keeps_config) return NIB_OK;
    if (same(job->convention, "gpt-oss") && for_vllm) return check_gpt_oss(job);
    if (!same(job->convention, "compressed-tensors")) return NIB_OK;
    for (size_t i = 0; i < job->targets.count; i++)
        if (target_at(job, i)->stored.act_order && (for_transformers || for_vllm))
            return REFUSE(job, target_at(job, i)->source.name,
                          "it has act-order, which transformers and vLLM read only as gptq since "
                          "compressed-tensors 0.21; --loader nibblas writes it all the same, for "
                          "nibblas and older releases");
    if (for_transformers) TRY(suit_transformers(job));
    return for_vllm ? suit_vllm(job) : NIB_OK;
}
