// The table of conventions. With the refusals, it has every quant_method that transformers, vLLM,
// AutoRound and GPTQModel define.
#include "conventions/settings.h"
#include "runtime/numbers.h"

static const struct traits *const TRAITS[] = {
    &nib_float_traits,
    &nib_gptq_traits,
    &nib_gptq_v2_traits,
    &nib_awq_traits,
    &nib_compressed_tensors_traits,
    &nib_modelopt_traits,
    &nib_fp8_traits,
    &nib_gpt_oss_traits,
    &nib_quark_traits,
    &nib_mlx_traits,
    &nib_bitsandbytes_traits,
    // These have no tensors of their own. Their readers name the conventions that they borrow.
    &nib_auto_round_traits,
    &nib_torchao_traits,
};

static const struct {
    const char *names, *reason;
} REFUSED[] = {
    {"bitsandbytes_8bit, aqlm, vptq, higgs, exl3",
     "nibblas runs no format with its codebooks or scales"},
    {"gguf", "nibblas reads ggml's blocks only from a GGUF file"},
    {"hqq, sinq", "its zero points are not integers"},
    {"spqr", "it keeps outliers apart from the codes"},
    {"bitnet, gemma", "it has codes of 2 bits, and needs its activations rounded"},
    {"fp_quant, paroquant", "it rotates the activations"},
    {"eetq, qqq, nvfp4, fouroversix, humming, quanto, inkling2",
     "its tensors are arranged for its own kernels"},
};

const struct traits *nib_traits_of(const char *convention) {
    for (size_t i = 0; i < COUNT(TRAITS); i++)
        if (same(TRAITS[i]->name, convention)) return TRAITS[i];
    return &nib_float_traits;
}

enum home nib_home_of(const char *method) {
    for (size_t i = 0; i < COUNT(TRAITS); i++)
        if (TRAITS[i]->home && nib_find_choice(TRAITS[i]->methods[0].names, method) >= 0)
            return TRAITS[i]->home;
    return NO_OTHER_HOME;
}

// Later rows win. Only in hf_quant_config.json does a null say something: that weights are floats.
const char *nib_method_by_keys(enum home home, json_object *object) {
    for (size_t i = COUNT(TRAITS); i-- && json_object_is_type(object, json_type_object);) {
        if (TRAITS[i]->home != home || !TRAITS[i]->keys) continue;
        json_object_object_foreach(object, key, value) {
            if ((value || home == IN_HF_QUANT_CONFIG) && is_among(key, TRAITS[i]->keys))
                return TRAITS[i]->name;
        }
    }
    return NULL;
}

const struct suffix *nib_find_suffix(const char *name, const struct traits **owner) {
    static const struct suffix NONE = {"", NIB_CODES, NO_PROOF};
    const struct suffix *best = &NONE;
    const struct traits *own = *owner;
    for (size_t i = 0; i < COUNT(TRAITS); i++)
        for (size_t j = 0; j < MOST_SUFFIXES && TRAITS[i]->suffixes[j].text; j++) {
            const struct suffix *suffix = &TRAITS[i]->suffixes[j];
            if (ends_with(name, suffix->text) &&
                strlen(suffix->text) + (TRAITS[i] == own) > strlen(best->text))
                best = suffix, *owner = TRAITS[i];
        }
    return best;
}

nib_role nib_suffix_role(const char *convention, const char *suffix) {
    if (!convention || !suffix || !*suffix) return NIB_ROLES;
    const struct traits *own = nib_traits_of(convention), *owner = own;
    const struct suffix *found = nib_find_suffix(suffix, &owner);
    bool may_be_reciprocal = found->role == NIB_GLOBAL_SCALE && owner != own;
    return same(found->text, suffix) && !may_be_reciprocal ? found->role : NIB_ROLES;
}

nib_status nib_add_way_out(nib_context *context) {
    size_t length = strlen(context->message);
    (void)snprintf(context->message + length, MESSAGE_BYTES - length,
                   "; start from the model's float weights, which nibblas can quantize");
    return NIB_UNSUPPORTED;
}

static nib_status read_or_refuse(struct settings *settings, const char *name, json_object *object) {
    for (size_t i = 0; i < COUNT(TRAITS); i++)
        for (size_t j = 0; j < MOST_METHODS && TRAITS[i]->methods[j].names; j++) {
            const struct method *method = &TRAITS[i]->methods[j];
            if (nib_find_choice(method->names, name) < 0) continue;
            settings->config->convention = TRAITS[i]->name;
            settings->config->dialect = method->dialect;
            return method->read ? method->read(settings, object) : NIB_OK;
        }
    const char *reason = "nibblas does not know it";
    for (size_t i = 0; i < COUNT(REFUSED); i++)
        if (nib_find_choice(REFUSED[i].names, name) >= 0) reason = REFUSED[i].reason;
    return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                         "the quant_method " QUOTED " cannot be read: %s", name, reason);
}

nib_status nib_read_method(struct settings *settings, const char *method, json_object *object) {
    nib_status status = read_or_refuse(settings, method, object);
    return status == NIB_UNSUPPORTED ? nib_add_way_out(settings->context) : status;
}
