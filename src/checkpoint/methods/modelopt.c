// The settings of NVIDIA ModelOpt. Its formats differ in their tensors, so no rules are needed.
#include "checkpoint/settings.h"

static const char ALGORITHMS[] =
    "NVFP4, W4A16_NVFP4, W4A16_MXFP4, MXFP8, FP8, FP8_PER_CHANNEL_PER_TOKEN, "
    "FP8_PB_WO, W8A16, MIXED_PRECISION";

static const struct {
    const char *format, *group; // NULL where the group size means nothing
} FORMATS[] = {{"nvfp4", "16"},      {"nvfp4", "16"},        {"mxfp4", "32"},
               {"mxfp8", "32"},      {"fp8-tensor", NULL},   {"fp8-channel", NULL},
               {"fp8-block", "128"}, {"int8-channel", NULL}, {NULL, NULL}};

static nib_status read_algorithm(struct settings *settings, json_object *object) {
    int index = -1;
    TRY(nib_require_blank(settings, object, "pre_quant_scale"));
    TRY(nib_read_choice(settings, object, "quant_algo", ALGORITHMS, &index));
    if (index < 0 || !FORMATS[index].format) return NIB_OK;
    const char *group = NULL;
    TRY(nib_read_text(settings, nib_member(object, "group_size"), &group));
    if (group && FORMATS[index].group && nib_find_choice(FORMATS[index].group, group) < 0)
        return nib_refuse_member(settings, object, "group_size", FORMATS[index].group);
    return nib_add_fallback(settings, FORMATS[index].format);
}

nib_status nib_read_modelopt(struct settings *settings, json_object *object) {
    settings->checkpoint->config.convention = "modelopt";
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
