// The settings of AMD Quark. Its formats differ in their tensors, so no rules are needed.
#include "checkpoint/settings.h"

static nib_status read_layer(struct settings *settings, json_object *layer) {
    json_object *weight = NULL;
    int is_fp8 = 0, per_channel = 0;
    TRY(nib_read_object(settings, layer, "weight", &weight));
    if (!weight) return NIB_OK;
    TRY(nib_require_member(settings, weight, "dtype"));
    TRY(nib_read_choice(settings, weight, "dtype", "fp4, fp8_e4m3", &is_fp8));
    if (is_fp8) {
        int64_t axis = 0;
        TRY(nib_read_choice(settings, weight, "qscheme", "per_tensor, per_channel", &per_channel));
        TRY(nib_read_integer(settings, weight, "ch_axis", &axis));
        if (per_channel && axis != 0) return nib_refuse_member(settings, weight, "ch_axis", "0");
        return nib_add_fallback(settings, per_channel ? "fp8-channel" : "fp8-tensor");
    }
    int64_t group = 32;
    TRY(nib_read_choice(settings, weight, "qscheme", "per_group", NULL));
    TRY(nib_read_choice(settings, weight, "scale_format", "e8m0", NULL));
    TRY(nib_read_integer(settings, weight, "group_size", &group));
    if (group != 32) return nib_refuse_member(settings, weight, "group_size", "32");
    return nib_add_fallback(settings, "mxfp4");
}

static nib_status read_overrides(struct settings *settings, json_object *object, const char *key) {
    json_object *layers = NULL;
    TRY(nib_read_object(settings, object, key, &layers));
    if (!layers) return NIB_OK;
    json_object_object_foreach(layers, name, layer) {
        TRY(nib_read_object(settings, layers, name, &layer));
        TRY(read_layer(settings, layer));
    }
    return NIB_OK;
}

// These rotations are applied to the activations while the model runs.
static nib_status refuse_rotations(struct settings *settings, json_object *algorithms) {
    if (!json_object_is_type(algorithms, json_type_array)) return NIB_OK;
    for (size_t i = 0; i < json_object_array_length(algorithms); i++) {
        json_object *algorithm = json_object_array_get_idx(algorithms, i);
        TRY(nib_require_blank(settings, algorithm, "online_r1_rotation"));
        TRY(nib_require_blank(settings, algorithm, "r3"));
        TRY(nib_require_blank(settings, algorithm, "r4"));
    }
    return NIB_OK;
}

nib_status nib_read_quark(struct settings *settings, json_object *object) {
    settings->checkpoint->config.convention = "quark";
    TRY(nib_read_choice(settings, nib_member(object, "export"), "weight_format", "real_quantized",
                        NULL));
    TRY(refuse_rotations(settings, nib_member(object, "algo_config")));
    TRY(read_layer(settings, nib_member(object, "global_quant_config")));
    TRY(read_overrides(settings, object, "layer_quant_config"));
    return read_overrides(settings, object, "layer_type_quant_config");
}
