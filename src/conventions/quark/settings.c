// The settings of AMD Quark. Its integers are arranged as AWQ's or compressed-tensors' are.
#include "conventions/settings.h"

enum dtype { FP4, FP8, INT4, UINT4, INT8, UINT8, FIRST_FLOAT };
static const char DTYPES[] = "fp4, fp8_e4m3, int4, uint4, int8, uint8, bfloat16, float16";
enum qscheme { TENSOR, CHANNEL, GROUP, BLOCK };

struct weight {
    json_object *object, *scales; // the second says how its scales are quantized, or is NULL
    int dtype, qscheme;
    int64_t group;
    bool in_order;
};

static nib_status name_floats(struct settings *settings, const struct weight *weight,
                              struct scheme *scheme) {
    if (weight->dtype == FP8 && weight->qscheme == BLOCK)
        return nib_name_fp8_blocks(settings, weight->object, "block_size", scheme);
    if (weight->dtype == FP8 && weight->qscheme != GROUP)
        return name_format(scheme, weight->qscheme == CHANNEL ? "fp8-channel" : "fp8-tensor");
    TRY(nib_read_choice(settings, weight->object, "qscheme", "per_group", NULL));
    if (weight->scales) {
        scheme->convention = "modelopt";
        return nib_name_nvfp4(settings, weight->group, scheme);
    }
    TRY(nib_read_choice(settings, weight->object, "scale_format", "e8m0", NULL));
    if (weight->group != 32) return nib_refuse_member(settings, weight->object, "group_size", "32");
    return name_format(scheme, weight->dtype == FP8 ? "mxfp8" : "mxfp4");
}

static nib_status name_integers(struct settings *settings, const struct weight *weight,
                                struct scheme *scheme) {
    bool is_signed = weight->dtype == INT4 || weight->dtype == INT8, symmetric = true;
    bool nibbles = weight->dtype <= UINT4, grouped = weight->qscheme == GROUP;
    TRY(nib_read_choice(settings, weight->object, "qscheme",
                        nibbles ? "per_channel, per_group" : "per_tensor, per_channel, per_group",
                        NULL));
    TRY(nib_read_choice(settings, weight->object, "zero_point_type", "int32", NULL));
    TRY(nib_read_flag(settings, weight->object, "symmetric", &symmetric));
    scheme->convention = nibbles && grouped ? "awq" : "compressed-tensors";
    scheme->unpacked = !nibbles;
    scheme->one_scale = weight->qscheme == TENSOR;
    scheme->dialect = (nib_dialect){.transposed = !nibbles && grouped,
                                    .other_sign = is_signed == nibbles,
                                    .other_order = nibbles && weight->in_order == grouped};
    return nib_name_integers(settings, is_signed && symmetric ? NIB_ZERO_NONE : NIB_ZERO_POINT,
                             nibbles ? 4 : 8, grouped ? weight->group : -1, scheme);
}

// A list has stages. The only second stage that nibblas reads is NVFP4's, for the scales.
static nib_status read_stages(struct settings *settings, json_object *layer,
                              struct weight *weight) {
    json_object *stages = weight->object = nib_member(layer, "weight");
    if (!json_object_is_type(stages, json_type_array))
        return nib_read_object(settings, layer, "weight", &weight->object);
    size_t count = json_object_array_length(stages);
    weight->object = json_object_array_get_idx(stages, 0);
    weight->scales = json_object_array_get_idx(stages, 1);
    if (count < 2) return NIB_OK;
    if (count > 2) return nib_refuse_member(settings, layer, "weight", "one or two stages");
    TRY(nib_read_choice(settings, weight->object, "dtype", "fp4", NULL));
    TRY(nib_read_choice(settings, weight->scales, "dtype", "fp8_e4m3", NULL));
    return nib_read_choice(settings, weight->scales, "qscheme", "per_tensor", NULL);
}

// Leaves `added` NULL for a layer whose weights stay floats.
static nib_status read_layer(struct settings *settings, json_object *layer, bool in_order,
                             struct scheme **added) {
    struct weight weight = {.group = 32, .in_order = in_order};
    TRY(read_stages(settings, layer, &weight));
    if (!weight.object) return NIB_OK;
    TRY(nib_require_member(settings, weight.object, "dtype"));
    TRY(nib_read_choice(settings, weight.object, "dtype", DTYPES, &weight.dtype));
    if (weight.dtype >= FIRST_FLOAT) return NIB_OK;
    TRY(nib_read_choice(settings, weight.object, "qscheme",
                        "per_tensor, per_channel, per_group, per_block", &weight.qscheme));
    if (weight.qscheme == GROUP)
        TRY(nib_read_integer(settings, weight.object, "group_size", &weight.group));
    int64_t axis = weight.qscheme == GROUP;
    TRY(nib_read_integer(settings, weight.object, "ch_axis", &axis));
    if ((weight.qscheme == CHANNEL && axis != 0) ||
        (weight.qscheme == GROUP && axis != 1 && axis != -1))
        return nib_refuse_member(settings, weight.object, "ch_axis",
                                 "scales for outputs, or for groups of inputs");
    struct scheme scheme = {0};
    TRY((weight.dtype <= FP8 ? name_floats : name_integers)(settings, &weight, &scheme));
    return nib_add_scheme(settings, &scheme, added);
}

// Quark names layers by shell patterns.
static nib_status add_shell_pattern(struct settings *settings, struct scheme *scheme,
                                    const char *shell, int64_t rank) {
    char pattern[2 * NAME_ROOM], *end = pattern;
    if (strlen(shell) > MOST_NAME_BYTES) return NIB_OK;
    for (const char *at = shell, *class_end = shell; *at; at++) {
        bool in_class = at < class_end;
        if (!in_class && *at == '[' && at[1] && strchr(at + 2, ']')) {
            class_end = strchr(at + 2, ']') + 1;
            end = stpcpy(end, at[1] == '!' ? "[^" : "[");
            at += at[1] == '!';
        } else if (!in_class && strchr("*?", *at)) {
            end = stpcpy(end, *at == '*' ? ".*" : ".");
        } else {
            if (strchr(in_class ? "\\^" : "\\^$.|+(){}[", *at)) *end++ = '\\';
            *end++ = *at;
        }
    }
    stpcpy(end, "$");
    return nib_add_pattern(settings, scheme, pattern, rank);
}

static nib_status read_overrides(struct settings *settings, json_object *object, const char *key,
                                 bool in_order) {
    json_object *layers = NULL;
    int64_t rank = 0;
    TRY(nib_read_object(settings, object, key, &layers));
    if (!layers) return NIB_OK;
    json_object_object_foreach(layers, name, layer) {
        struct scheme *added = NULL;
        TRY(nib_read_object(settings, layers, name, &layer));
        TRY(read_layer(settings, layer, in_order, &added));
        // Formats of floats differ in their tensors, so they need no rule to be found.
        if (added && (same(key, "layer_type_quant_config") || !strstr(added->format, "int")))
            added->fallback = true;
        else if (added)
            TRY(add_shell_pattern(settings, added, name, rank++));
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

static nib_status read_settings(struct settings *settings, json_object *object) {
    json_object *export = nib_member(object, "export");
    struct scheme *usual = NULL;
    int in_order = 0;
    TRY(nib_read_choice(settings, export, "weight_format", "real_quantized", NULL));
    TRY(nib_read_choice(settings, export, "pack_method", "reorder, order", &in_order));
    TRY(refuse_rotations(settings, nib_member(object, "algo_config")));
    // The first fallback that fits wins, and a type's settings outrank the global ones.
    TRY(read_overrides(settings, object, "layer_type_quant_config", in_order));
    TRY(read_layer(settings, nib_member(object, "global_quant_config"), in_order, &usual));
    if (usual) usual->fallback = true;
    return read_overrides(settings, object, "layer_quant_config", in_order);
}

const struct traits nib_quark_traits = {
    .name = "quark",
    .methods = {{"quark", read_settings, NULL}},
};
