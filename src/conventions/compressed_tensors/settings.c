// The settings of compressed-tensors.
#include "conventions/settings.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

static const char FORMATS[] =
    "pack-quantized, int-quantized, float-quantized, naive-quantized, "
    "nvfp4-pack-quantized, mxfp4-pack-quantized, mxfp8-quantized, mixed-precision, dense";
enum { PACKED, UNPACKED, NVFP4 = 4, MIXED = 7 };

static const char STRATEGIES[] = "tensor, channel, group, tensor_group, block";
enum strategy { TENSOR, CHANNEL, GROUP, TENSOR_GROUP, BLOCK };

// Exact names outrank patterns.
enum { NAME_RANK = -1 };

struct weights {
    json_object *object;
    int64_t bits, group;
    int strategy, format;
};

static nib_status name_floats(struct settings *settings, const struct weights *weights,
                              struct recipe *recipe) {
    if (weights->bits == 8 && weights->strategy == BLOCK)
        return nib_name_fp8_blocks(settings, weights->object, "block_structure", recipe);
    if (weights->bits == 8 && weights->strategy <= CHANNEL)
        return name_format(recipe, weights->strategy == TENSOR ? "fp8-tensor" : "fp8-channel");
    if (weights->bits == 4 && (weights->group == 16 || weights->format == NVFP4))
        return nib_name_nvfp4(settings, weights->group, recipe);
    if (weights->group == 32 && (weights->bits == 4 || weights->bits == 8))
        return name_format(recipe, weights->bits == 4 ? "mxfp4" : "mxfp8");
    return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                         "nibblas does not read %" PRId64 "-bit floats in groups of %" PRId64,
                         weights->bits, weights->group);
}

static nib_status name_integers(struct settings *settings, const struct weights *weights,
                                bool symmetric, struct recipe *recipe) {
    if (weights->strategy == TENSOR_GROUP || (weights->strategy == BLOCK && !symmetric))
        return nib_refuse_member(settings, weights->object, "strategy",
                                 "tensor, channel, group for such integers");
    recipe->one_scale = weights->strategy == TENSOR;
    int64_t block[2] = {0, weights->strategy == GROUP ? weights->group : -1};
    if (weights->strategy == BLOCK)
        TRY(nib_read_block(settings, weights->object, "block_structure", block));
    recipe->dialect.block_rows = block[0];
    const char *order = NULL;
    TRY(nib_read_text(nib_member(weights->object, "actorder"), &order));
    recipe->dialect.needs_order =
        block[1] != -1 && nib_find_choice("group, dynamic, true", order) >= 0;
    // Unpacked, a narrower code takes a whole byte, and is the same number as an 8-bit one.
    int64_t bits = recipe->unpacked && weights->bits > 0 && weights->bits < 8 ? 8 : weights->bits;
    return nib_name_integers(settings, symmetric ? NIB_ZERO_NONE : NIB_ZERO_POINT, bits, block[1],
                             recipe);
}

static nib_status read_weights(struct settings *settings, json_object *object, int format,
                               struct recipe *recipe) {
    struct weights weights = {.object = object, .bits = 8, .group = -1, .format = format};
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
    // Older mixed checkpoints leave the format out. Loaders then pack only weight-only integers.
    if (format == MIXED) format = nib_member(group, "input_activations") ? UNPACKED : PACKED;
    struct recipe recipe = {0}, *added = NULL;
    TRY(read_weights(settings, weights, format, &recipe));
    TRY(nib_add_recipe(settings, &recipe, &added));
    return read_targets(settings, group, added, rank);
}

nib_status nib_read_compressed_tensors(struct settings *settings, json_object *object) {
    settings->config->convention = "compressed-tensors";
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
