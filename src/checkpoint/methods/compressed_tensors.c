// The settings of compressed-tensors.
#include "checkpoint/settings.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

static const char FORMATS[] =
    "pack-quantized, int-quantized, float-quantized, naive-quantized, "
    "nvfp4-pack-quantized, mxfp4-pack-quantized, mxfp8-quantized, mixed-precision, dense";
enum { PACKED, MIXED = 7 };

static const char STRATEGIES[] = "tensor, channel, group, tensor_group, block";
enum strategy { TENSOR, CHANNEL, GROUP, TENSOR_GROUP, BLOCK };

// Exact names outrank patterns.
enum { NAME_RANK = -1 };

struct weights {
    json_object *object;
    int64_t bits, group;
    int strategy;
};

static nib_status name_floats(struct settings *settings, const struct weights *weights,
                              struct recipe *recipe) {
    const char *format = NULL;
    if (weights->strategy == BLOCK)
        TRY(nib_read_block(settings, weights->object, "block_structure"));
    if (weights->bits == 8)
        format = weights->strategy == TENSOR    ? "fp8-tensor"
                 : weights->strategy == CHANNEL ? "fp8-channel"
                 : weights->strategy == BLOCK   ? "fp8-block"
                 : weights->group == 32         ? "mxfp8"
                                                : NULL;
    if (weights->bits == 4)
        format = weights->group == 16 ? "nvfp4" : weights->group == 32 ? "mxfp4" : NULL;
    if (!format)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "nibblas does not read %" PRId64 "-bit floats in groups of %" PRId64,
                             weights->bits, weights->group);
    (void)snprintf(recipe->format, sizeof recipe->format, "%s", format);
    return NIB_OK;
}

static nib_status name_integers(struct settings *settings, const struct weights *weights,
                                bool symmetric, struct recipe *recipe) {
    if (weights->strategy == BLOCK || weights->strategy == TENSOR_GROUP)
        return nib_refuse_member(settings, weights->object, "strategy",
                                 "tensor, channel, group for integers");
    recipe->one_scale = weights->strategy == TENSOR;
    int64_t group = weights->strategy == GROUP ? weights->group : -1;
    const char *order = NULL;
    TRY(nib_read_text(settings, nib_member(weights->object, "actorder"), &order));
    recipe->needs_g_idx = group != -1 && nib_find_choice("group, dynamic, true", order) >= 0;
    // Unpacked, a 4-bit code takes a whole byte, and is the same number as an 8-bit one.
    int64_t bits = recipe->unpacked && weights->bits == 4 ? 8 : weights->bits;
    return nib_name_integers(settings, symmetric ? NIB_ZERO_NONE : NIB_ZERO_POINT, bits, group,
                             recipe);
}

static nib_status read_weights(struct settings *settings, json_object *object, int format,
                               struct recipe *recipe) {
    struct weights weights = {.object = object, .bits = 8, .group = -1};
    int is_float = 0;
    bool symmetric = true;
    TRY(nib_read_integer(settings, object, "num_bits", &weights.bits));
    TRY(nib_read_integer(settings, object, "group_size", &weights.group));
    weights.strategy = weights.group > 0                  ? GROUP
                       : nib_member(object, "group_size") ? CHANNEL
                                                          : TENSOR;
    TRY(nib_read_choice(settings, object, "strategy", STRATEGIES, &weights.strategy));
    TRY(nib_read_choice(settings, object, "type", "int, float", &is_float));
    TRY(nib_read_flag(settings, object, "symmetric", &symmetric));
    if (is_float && !symmetric)
        return nib_refuse_member(settings, object, "symmetric", "true for floats");
    if (is_float) return name_floats(settings, &weights, recipe);
    recipe->unpacked = format != PACKED;
    return name_integers(settings, &weights, symmetric, recipe);
}

static nib_status read_targets(struct settings *settings, json_object *group, struct recipe *recipe,
                               int64_t *rank) {
    json_object *targets = nib_member(group, "targets");
    if (!json_object_is_type(targets, json_type_array))
        return nib_refuse_member(settings, group, "targets", "a list");
    for (size_t i = 0; i < json_object_array_length(targets); i++) {
        const char *target = json_object_get_string(json_object_array_get_idx(targets, i));
        if (!target) return nib_refuse_member(settings, group, "targets", "a list of strings");
        if (strncmp(target, "re:", 3) == 0)
            TRY(nib_add_pattern(settings, recipe, target + 3, (*rank)++));
        else if (isupper((unsigned char)*target) && !strchr(target, '.')) // a class, such as Linear
            recipe->fallback = true;
        else
            TRY(nib_add_name(settings, recipe, target, NAME_RANK));
    }
    return NIB_OK;
}

static nib_status read_group(struct settings *settings, json_object *group, int format,
                             int64_t *rank) {
    json_object *weights = NULL;
    TRY(nib_read_object(settings, group, "weights", &weights));
    if (!weights) return NIB_OK;
    TRY(nib_read_choice(settings, group, "format", FORMATS, &format));
    if (format == MIXED) TRY(nib_require_member(settings, group, "format"));
    struct recipe recipe = {0}, *added = NULL;
    TRY(read_weights(settings, weights, format, &recipe));
    TRY(nib_add_recipe(settings, &recipe, &added));
    return read_targets(settings, group, added, rank);
}

nib_status nib_read_compressed_tensors(struct settings *settings, json_object *object) {
    settings->checkpoint->config.convention = "compressed-tensors";
    json_object *sparsity = nib_member(object, "sparsity_config"), *groups = NULL;
    // Zeros that are stored like any other weight need nothing more.
    if (nib_find_choice("dense", json_object_get_string(nib_member(sparsity, "format"))) < 0)
        TRY(nib_require_blank(settings, object, "sparsity_config"));
    TRY(nib_require_blank(settings, object, "transform_config"));

    int format = MIXED;
    int64_t rank = 0;
    TRY(nib_read_choice(settings, object, "format", FORMATS, &format));
    TRY(nib_read_object(settings, object, "config_groups", &groups));
    if (!groups) return NIB_OK;
    json_object_object_foreach(groups, key, group) {
        TRY(nib_read_object(settings, groups, key, &group));
        TRY(read_group(settings, group, format, &rank));
    }
    return NIB_OK;
}
