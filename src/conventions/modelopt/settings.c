// The settings of NVIDIA ModelOpt. Its formats differ in their tensors, so no rules are needed.
#include "conventions/settings.h"
#include "conventions/names.h"
#include "runtime/numbers.h"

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
    struct recipe recipe = {.fallback = true};
    int64_t group = usual;
    if (usual) TRY(nib_read_integer(settings, object, "group_size", &group));
    name_format(&recipe, format);
    if (same(format, "nvfp4"))
        TRY(nib_name_nvfp4(settings, group, &recipe));
    else if (same(format, "int8"))
        TRY(nib_name_integers(settings, NIB_ZERO_NONE, 8, group, &recipe));
    else if (group != usual)
        return nib_refuse_member(settings, object, "group_size", usual == 32 ? "32" : "128");
    return nib_add_recipe(settings, &recipe, NULL);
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

nib_status nib_read_modelopt(struct settings *settings, json_object *object) {
    settings->config->convention = "modelopt";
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
