#include "conventions/activations.h"

#include "conventions/names.h"
#include "conventions/traits.h"
#include "runtime/context.h"
#include "runtime/json.h"

static bool says(json_object *object, const char *key, const char *patterns) {
    const char *value = json_object_get_string(nib_member(object, key));
    return value && is_among(value, patterns);
}

// Producers copy each other's keys, so every one counts in every convention.
nib_status nib_read_declared(const nib_config *config, struct declared *declared) {
    struct parsed parsed;
    TRY(nib_json_parse(config->quantization ? config->quantization : "{}", &parsed));
    json_object *whole = parsed.value;
    NEED(whole);
    json_object *top =
        nib_member(whole, "quantization") ? nib_member(whole, "quantization") : whole;
    json_object *groups = nib_member(top, "config_groups"),
                *cache = nib_member(top, "kv_cache_scheme");
    bool has_8_bits = json_object_get_int(nib_member(cache, "num_bits")) == 8;
    *declared = (struct declared){
        .activations = nib_member(top, "activation_scheme") ||
                       nib_member(top, "activation_scale_ub") || nib_member(top, "qscheme_act") ||
                       (nib_member(top, "act_bits") &&
                        json_object_get_int(nib_member(top, "act_bits")) < 16) ||
                       nib_member(nib_member(top, "global_quant_config"), "input_tensors") ||
                       says(top, "quant_algo", "FP8 NVFP4 MXFP[48] FP8_P[BE]* W[48]A8* MIXED*"),
        .kv_cache = cache || nib_member(top, "kv_cache_quant_algo"),
        .fp8_kv_cache = says(top, "kv_cache_quant_algo", "FP8") ||
                        says(top, "kv_cache_scheme", "FP8") ||
                        (says(cache, "type", "float") && has_8_bits) ||
                        nib_traits_of(config->convention)->has_fp8_kv_cache,
    };
    if (json_object_is_type(groups, json_type_object)) {
        json_object_object_foreach(groups, name, group) {
            declared->activations |= name && nib_member(group, "input_activations");
        }
    }
    json_object_put(whole);
    return NIB_OK;
}
