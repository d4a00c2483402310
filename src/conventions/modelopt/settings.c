// The settings of NVIDIA ModelOpt. Its formats differ in their tensors, so no rules are needed.
#include "conventions/settings.h"
#include "conventions/compressed_tensors/settings.h"
#include "runtime/numbers.h"

// ---- Reading ---------------------------------------------------------------------------------

static const struct {
    const char *algorithms, *format;
    int64_t group; // the default; 0 where the group size means nothing
} ALGORITHMS[] = {
    {"NVFP4, W4A16_NVFP4", "nvfp4", 16},
    {"W4A8_NVFP4_FP8", "nvfp4", 32},
    {"MXFP4, W4A16_MXFP4, W4A8_MXFP4_FP8", "mxfp4", 32},
    {"MXFP8", "mxfp8", 32},
    {"FP8, W8A16_FP8", "fp8-tensor", 0},
    {"FP8_PER_CHANNEL_PER_TOKEN", "fp8-channel", 0},
    {"FP8_PB_WO, FP8_PB_REAL", "fp8-block", 128},
    {"W8A16, W8A8_SQ_PER_CHANNEL", "int8-channel", 0},
    {"INT8_PB_WO", "int8", 128},
};

static nib_status add_format(struct settings *settings, json_object *object, const char *format,
                             int64_t usual) {
    struct scheme scheme = {0};
    int64_t group = usual;
    if (usual) TRY(nib_read_integer(settings, object, "group_size", &group));
    name_format(&scheme, format);
    if (same(format, "nvfp4"))
        TRY(nib_name_nvfp4(settings, group, &scheme));
    else if (same(format, "int8"))
        TRY(nib_name_integers(settings, NIB_ZERO_NONE, 8, group, &scheme));
    else if (group != usual)
        return nib_refuse_member(settings, object, "group_size", usual == 32 ? "32" : "128");
    return nib_add_fallback(settings, scheme);
}

static nib_status read_algorithm(struct settings *settings, json_object *object) {
    const char *name = NULL;
    TRY(nib_read_text(nib_member(object, "quant_algo"), &name));
    if (!name || nib_find_choice("MIXED_PRECISION", name) == 0) return NIB_OK;
    for (size_t i = 0; i < COUNT(ALGORITHMS); i++) {
        if (nib_find_choice(ALGORITHMS[i].algorithms, name) < 0) continue;
        TRY(nib_require_blank(settings, object, "pre_quant_scale"));
        return add_format(settings, object, ALGORITHMS[i].format, ALGORITHMS[i].group);
    }
    return MISCONFIGURED(
        settings, NIB_UNSUPPORTED, "the quant_algo " QUOTED " cannot be read: %s", name,
        is_among(name, "*_AWQ *_SVD") ? "it rescales each layer's inputs while the model runs"
                                      : "nibblas runs no such format");
}

static nib_status read_settings(struct settings *settings, json_object *object) {
    settings->transposes_stacks = true; // it splits all but those of gpt-oss and Llama 4
    json_object *layers = NULL;
    TRY(read_algorithm(settings, object));
    TRY(nib_read_object(settings, object, "quantized_layers", &layers));
    if (!layers) return NIB_OK;
    json_object_object_foreach(layers, name, layer) {
        TRY(nib_read_object(settings, layers, name, &layer));
        TRY(read_algorithm(settings, layer));
    }
    return NIB_OK;
}

// ---- Writing ---------------------------------------------------------------------------------

static const char *algorithm_of(const struct config_group *group) {
    const char *format = group->format_name;
    return same(format, "nvfp4")         ? (group->activations ? "NVFP4" : "W4A16_NVFP4")
           : same(format, "mxfp4")       ? "W4A16_MXFP4"
           : same(format, "mxfp8")       ? "MXFP8"
           : same(format, "fp8-tensor")  ? "FP8"
           : same(format, "fp8-channel") ? "FP8_PER_CHANNEL_PER_TOKEN"
           : same(format, "fp8-block")   ? "FP8_PB_WO"
                                         : "W8A16";
}

static void write_algorithm(struct json object, const struct config_group *group) {
    set_string(object, "quant_algo", algorithm_of(group));
    if (group->format.block_columns) set_integer(object, "group_size", group->format.block_columns);
}

static void write_algorithms(const struct description *model, struct json object) {
    if (model->group_count == 1) {
        write_algorithm(object, model->groups);
        return;
    }
    set_string(object, "quant_algo", "MIXED_PRECISION");
    struct json layers = set_object(object, "quantized_layers");
    for (const struct module *module = model->quantized; module->name; module++)
        write_algorithm(set_object(layers, module->name), module->group);
}

static void write_producer(struct json object) {
    struct json producer = set_object(object, "producer");
    set_string(producer, "name", "modelopt");
    set_string(producer, "converted_by", "nibblas");
}

// It says the same as config.json, in older words.
static void write_own_file(const struct description *model, struct json file) {
    write_producer(file);
    struct json quantization = set_object(file, "quantization");
    write_algorithms(model, quantization);
    if (model->has_kv_scales)
        set_string(quantization, "kv_cache_quant_algo", "FP8");
    else
        set_null(quantization, "kv_cache_quant_algo");
    nib_list_floats(model, quantization, "exclude_modules");
}

static nib_status write_settings(const struct description *model, struct json config) {
    set_string(config, "quant_method", "modelopt");
    write_producer(config);
    write_algorithms(model, config);
    struct json groups = set_object(config, "config_groups");
    for (size_t i = 0; i < model->group_count; i++)
        nib_write_config_group(model, groups, i, model->group_count == 1 ? "Linear" : NULL);
    nib_write_kv_cache_scheme(model, config);
    nib_list_floats(model, config, "ignore");
    write_own_file(model, set_object(model->files, "hf_quant_config.json"));
    return NIB_OK;
}

// ---- Traits ----------------------------------------------------------------------------------

const struct traits nib_modelopt_traits = {
    .name = "modelopt",
    .methods =
        {{"modelopt, modelopt_fp4, modelopt_fp8, modelopt_mxfp8, modelopt_int8, modelopt_mixed",
          read_settings, NULL}},
    .home = IN_HF_QUANT_CONFIG,
    .keys = "quant_algo",
    .suffixes = {{".weight_scale_2", NIB_GLOBAL_SCALE, PROOF_ANYWHERE},
                 // Those of stacked experts.
                 {"_weight_scale", NIB_SCALES, PROOF_HERE},
                 {"_weight_scale_2", NIB_GLOBAL_SCALE, PROOF_HERE},
                 {"_scale_2", NIB_GLOBAL_SCALE, NO_PROOF}},
    .target = "modelopt",
    .write = write_settings,
    .static_scales = {"fp8-tensor", "input_scale", .nvfp4_multiplies = true,
                      .kv_in_projections = true},
    .format_sets_activations = true,
    .lacks_weight_only_fp8 = true,
};
