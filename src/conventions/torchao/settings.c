// The settings of torchao. Its FP8 and its integers of a byte each are compressed-tensors' tensors
// under other names, and their shapes tell what a scale covers.
#include "conventions/settings.h"

static const char FP8_TYPES[] = "Float8WeightOnlyConfig, Float8DynamicActivationFloat8WeightConfig";
static const char INTEGER_TYPES[] = "Int8WeightOnlyConfig, Int8DynamicActivationInt8WeightConfig, "
                                    "IntxWeightOnlyConfig, Int8DynamicActivationIntxWeightConfig";

static json_object *data_of(json_object *object, const char *key) {
    return nib_member(nib_member(object, key), "_data");
}

static nib_status add_integers(struct settings *settings, json_object *data) {
    int64_t group = -1;
    const char *mapping = NULL;
    TRY(nib_read_choice(settings, nib_member(data, "intx_packing_format"), "_data",
                        "UNPACKED_TO_INT8", NULL));
    TRY(nib_read_integer(settings, data, "group_size", &group));
    TRY(nib_read_integer(settings, data_of(data, "granularity"), "group_size", &group));
    TRY(nib_read_integer(settings, data_of(data, "weight_granularity"), "group_size", &group));
    json_object *type = data_of(data, "mapping_type");
    TRY(nib_read_text(type ? type : data_of(data, "weight_mapping_type"), &mapping));
    nib_zero_kind zero = mapping && same(mapping, "ASYMMETRIC") ? NIB_ZERO_POINT : NIB_ZERO_NONE;
    struct scheme scheme = {.unpacked = true};
    TRY(nib_name_integers(settings, zero, 8, group, &scheme));
    TRY(nib_add_fallback(settings, scheme));
    scheme.one_scale = true;
    return group == -1 ? nib_add_fallback(settings, scheme) : NIB_OK;
}

// Reads one configuration, or each of those that it gives to layers by name.
static nib_status read_configuration(struct settings *settings, json_object *object) {
    const char *type = NULL;
    json_object *data = nib_member(object, "_data"), *layers = NULL;
    if (!object) return NIB_OK;
    TRY(nib_read_text(nib_member(object, "_type"), &type));
    if (nib_find_choice(INTEGER_TYPES, type) >= 0) return add_integers(settings, data);
    if (nib_find_choice(FP8_TYPES, type) >= 0) {
        TRY(nib_add_fallback(settings, (struct scheme){.format = "fp8-channel"}));
        TRY(nib_add_fallback(settings, (struct scheme){.format = "fp8-tensor"}));
        return nib_add_fallback(settings, (struct scheme){.format = "fp8-block"});
    }
    TRY(nib_read_object(settings, data, "module_fqn_to_config", &layers));
    TRY(nib_read_object(settings, data, "fqn_to_config", &layers));
    if (!layers)
        return nib_refuse_member(settings, object, "_type",
                                 "torchao's Float8, Int8 and Intx weights");
    json_object_object_foreach(layers, name, layer) {
        if (name) TRY(read_configuration(settings, layer));
    }
    return NIB_OK;
}

static nib_status read_settings(struct settings *settings, json_object *object) {
    settings->config->convention = "compressed-tensors";
    json_object *usual = nib_member(nib_member(object, "quant_type"), "default");
    if (usual) return read_configuration(settings, usual);
    return nib_refuse_member(settings, object, "quant_type", "torchao's configuration objects");
}

const struct traits nib_torchao_traits = {
    .name = "torchao",
    .methods = {{"torchao", read_settings, "torchao"}},
    .suffixes = {{"._weight_qdata", NIB_CODES, PROOF_ANYWHERE},
                 {"._weight_scale", NIB_SCALES, PROOF_ANYWHERE},
                 {"._weight_zero_point", NIB_ZEROS, PROOF_ANYWHERE}},
};
