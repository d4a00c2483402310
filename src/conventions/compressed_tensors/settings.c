// The settings of compressed-tensors.
#include "conventions/compressed_tensors/settings.h"

#include "conventions/settings.h"

#include <ctype.h>
#include <inttypes.h>

// ---- Reading ---------------------------------------------------------------------------------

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
                              struct scheme *scheme) {
    if (weights->bits == 8 && weights->strategy == BLOCK)
        return nib_name_fp8_blocks(settings, weights->object, "block_structure", scheme);
    if (weights->bits == 8 && weights->strategy <= CHANNEL)
        return name_format(scheme, weights->strategy == TENSOR ? "fp8-tensor" : "fp8-channel");
    if (weights->bits == 4 && (weights->group == 16 || weights->format == NVFP4))
        return nib_name_nvfp4(settings, weights->group, scheme);
    if (weights->group == 32 && (weights->bits == 4 || weights->bits == 8))
        return name_format(scheme, weights->bits == 4 ? "mxfp4" : "mxfp8");
    return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                         "nibblas does not read %" PRId64 "-bit floats in groups of %" PRId64,
                         weights->bits, weights->group);
}

static nib_status name_integers(struct settings *settings, const struct weights *weights,
                                bool symmetric, struct scheme *scheme) {
    if (weights->strategy == TENSOR_GROUP || (weights->strategy == BLOCK && !symmetric))
        return nib_refuse_member(settings, weights->object, "strategy",
                                 "tensor, channel, group for such integers");
    scheme->one_scale = weights->strategy == TENSOR;
    int64_t block[2] = {0, weights->strategy == GROUP ? weights->group : -1};
    if (weights->strategy == BLOCK)
        TRY(nib_read_block(settings, weights->object, "block_structure", block));
    scheme->dialect.block_rows = block[0];
    const char *order = NULL;
    TRY(nib_read_text(nib_member(weights->object, "actorder"), &order));
    scheme->dialect.needs_order =
        block[1] != -1 && nib_find_choice("group, dynamic, true", order) >= 0;
    // Unpacked, a narrower code takes a whole byte, and is the same number as an 8-bit one.
    int64_t bits = scheme->unpacked && weights->bits > 0 && weights->bits < 8 ? 8 : weights->bits;
    return nib_name_integers(settings, symmetric ? NIB_ZERO_NONE : NIB_ZERO_POINT, bits, block[1],
                             scheme);
}

static nib_status read_weights(struct settings *settings, json_object *object, int format,
                               struct scheme *scheme) {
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
    if (is_float) return name_floats(settings, &weights, scheme);
    scheme->unpacked = format != PACKED;
    return name_integers(settings, &weights, symmetric, scheme);
}

static nib_status read_targets(struct settings *settings, json_object *group, struct scheme *scheme,
                               int64_t *rank) {
    json_object *targets = nib_member(group, "targets");
    if (!json_object_is_type(targets, json_type_array))
        return nib_refuse_member(settings, group, "targets", "a list");
    for (size_t i = 0; i < json_object_array_length(targets); i++) {
        const char *target = json_object_get_string(json_object_array_get_idx(targets, i));
        if (!target) return nib_refuse_member(settings, group, "targets", "a list of strings");
        if (strncmp(target, "re:", 3) == 0)
            TRY(nib_add_pattern(settings, scheme, target + 3, (*rank)++));
        else if (isupper((unsigned char)*target) && !strchr(target, '.')) // a class, such as Linear
            scheme->fallback = true;
        else
            TRY(nib_set_add_name(&scheme->rules, target, NAME_RANK));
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
    struct scheme scheme = {0}, *added = NULL;
    TRY(read_weights(settings, weights, format, &scheme));
    TRY(nib_add_scheme(settings, &scheme, &added));
    return read_targets(settings, group, added, rank);
}

static nib_status read_settings(struct settings *settings, json_object *object) {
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

// ---- Writing ---------------------------------------------------------------------------------

// How weights, activations or the KV cache are quantized: the library's QuantizationArgs.
struct arguments {
    int bits;
    const char *strategy;
    enum { STATIC, DYNAMIC, DYNAMIC_WITH_GLOBAL_SCALE } dynamic;
    int64_t block_rows, block_columns;
    nib_scale_kind scale;
    bool is_integer, has_zero_points, has_act_order;
};

static const struct arguments ACTIVATIONS[] = {
    [ACTIVATIONS_FP8_STATIC] = {8, "tensor", .dynamic = STATIC},
    [ACTIVATIONS_FP8_TOKEN] = {8, "token", .dynamic = DYNAMIC},
    [ACTIVATIONS_FP8_GROUP] = {8, "group", DYNAMIC, .block_columns = 128},
    [ACTIVATIONS_MXFP8] = {8, "group", DYNAMIC, .block_columns = 32, .scale = NIB_SCALE_E8M0},
    [ACTIVATIONS_NVFP4] = {4, "tensor_group", DYNAMIC_WITH_GLOBAL_SCALE, .block_columns = 16,
                           .scale = NIB_SCALE_E4M3},
};

static struct arguments arguments_of(const struct config_group *group) {
    const nib_format *format = &group->format;
    const char *strategy = format->block_rows ? "channel" : "tensor";
    if (format->block_columns) strategy = format->has_global_scale ? "tensor_group" : "group";
    if (format->block_rows > 1) strategy = "block";
    return (struct arguments){.bits = format->bits,
                              .strategy = strategy,
                              .block_rows = format->block_rows,
                              .block_columns = format->block_columns,
                              .scale = format->scale,
                              .is_integer = is_among(group->format_name, "*int*"),
                              .has_zero_points = format->zero != NIB_ZERO_NONE,
                              .has_act_order = group->has_act_order};
}

static void write_arguments(struct json object, struct arguments arguments) {
    set_integer(object, "num_bits", arguments.bits);
    set_string(object, "type", arguments.is_integer ? "int" : "float");
    set_flag(object, "symmetric", !arguments.has_zero_points);
    if (arguments.dynamic == DYNAMIC_WITH_GLOBAL_SCALE)
        set_string(object, "dynamic", "local");
    else
        set_flag(object, "dynamic", arguments.dynamic == DYNAMIC);
    set_string(object, "strategy", arguments.strategy);
    if (arguments.block_rows > 1) {
        struct json block = set_array(object, "block_structure");
        append_integer(block, arguments.block_rows);
        append_integer(block, arguments.block_columns);
    } else if (arguments.block_columns) {
        set_integer(object, "group_size", arguments.block_columns);
    }
    if (arguments.scale == NIB_SCALE_E8M0) set_string(object, "scale_dtype", "torch.uint8");
    if (arguments.scale == NIB_SCALE_E4M3) set_string(object, "scale_dtype", "torch.float8_e4m3fn");
    if (arguments.has_act_order) set_string(object, "actorder", "group");
}

static void write_activations(struct json object, const char *key, enum activations activations) {
    if (activations == ACTIVATIONS_FLOAT)
        set_null(object, key);
    else
        write_arguments(set_object(object, key), ACTIVATIONS[activations]);
}

void nib_write_kv_cache_scheme(const struct description *model, struct json config) {
    write_activations(config, "kv_cache_scheme",
                      model->has_kv_scales ? ACTIVATIONS_FP8_STATIC : ACTIVATIONS_FLOAT);
}

// Beside a tower, transformers renames "model" to "language_model".
static void append_short_name(const struct description *model, struct json patterns,
                              const struct module *module, const char *end) {
    if (!module->short_name) return;
    const char *start = is_among(module->short_name, "model.*") ? "re:.*" : "re:(.*[.])?";
    append_string(patterns, nib_regex(model->pool, start, module->short_name, end));
}

struct json nib_write_config_group(const struct description *model, struct json groups,
                                   size_t index, const char *pattern) {
    const struct config_group *group = &model->groups[index];
    struct json object = set_object(groups, nib_pool_print(model->pool, "group_%zu", index));
    struct json targets = set_array(object, "targets");
    if (pattern) append_string(targets, pattern);
    for (const struct module *module = model->quantized; module->name; module++) {
        if (module->group != group) continue;
        if (!pattern || module->is_head || module->is_embedding)
            append_string(targets, module->name);
        // transformers would take a pattern that mentions experts for theirs.
        if (!pattern && model->is_renamed && !strstr(module->name, "experts"))
            append_short_name(model, targets, module, "$");
    }
    write_arguments(set_object(object, "weights"), arguments_of(group));
    write_activations(object, "input_activations", group->activations);
    return object;
}

// Patterns are short, and still match where a loader renames the modules. NULL if none will do.
static const char *pattern_of(const struct description *model, size_t group) {
    if (model->group_count == 1) return "Linear";
    for (const struct module *module = model->quantized; module->name; module++)
        if (module->is_single_expert != (module->group == model->groups)) return NULL;
    if (group == 0) return "re:.*[.]experts[.][0-9]+[.](.*_proj|w[123]|fc[12])$";
    return model->group_count == 2 ? "Linear" : NULL;
}

static const char *compression_of(const struct config_group *group) {
    const char *format = group->format_name;
    return same(format, "nvfp4")       ? "nvfp4-pack-quantized"
           : same(format, "mxfp4")     ? "mxfp4-pack-quantized"
           : same(format, "mxfp8")     ? "mxfp8-quantized"
           : is_among(format, "fp8-*") ? "float-quantized"
                                       : "pack-quantized";
}

static void write_groups(const struct description *model, struct json groups) {
    for (size_t i = 0; i < model->group_count; i++) {
        struct json group = nib_write_config_group(model, groups, i, pattern_of(model, i));
        set_null(group, "output_activations");
        set_string(group, "format", compression_of(&model->groups[i]));
    }
    if (!model->lets_float_experts_through) return;
    // transformers decompresses all experts by the first group that mentions them, and lets float
    // ones through only if that group is FP8. This one matches no module, so it changes no other.
    struct json group = set_object(groups, "float_experts");
    append_string(set_array(group, "targets"), "re:no experts are quantized");
    write_arguments(set_object(group, "weights"), (struct arguments){8, .strategy = "channel"});
    set_string(group, "format", "float-quantized");
}

// transformers matches `ignore` against its own names, so most floats get a pattern too.
static void append_renamed_floats(const struct description *model, struct json ignore) {
    bool has_router = false;
    for (const struct module *module = model->floats; module->name; module++) {
        has_router |= is_among(module->name, "*.block_sparse_moe.gate *.router.layer");
        if (nib_needs_short_name(model, module)) append_short_name(model, ignore, module, "$");
        if (ends_with(module->name, ".experts")) // each of them, in vLLM
            append_short_name(model, ignore, module, "[.]");
    }
    if (!model->has_quantized_head && model->is_renamed)
        append_string(ignore, nib_pool_print(model->pool, "re:.*(%s)$", model->head_names));
    if (has_router) append_string(ignore, "re:.*\\.router$");
    if (model->float_tower)
        append_string(ignore, nib_pool_print(model->pool, "re:.*(%s)", model->float_tower));
}

static nib_status write_settings(const struct description *model, struct json config) {
    const char *compression = compression_of(model->groups);
    for (size_t i = 1; i < model->group_count; i++)
        if (!same(compression, compression_of(&model->groups[i]))) compression = "mixed-precision";
    set_string(config, "quant_method", "compressed-tensors");
    set_string(config, "format", compression);
    set_string(config, "quantization_status", "compressed");
    if (model->asks_to_expand) set_flag(config, "dequantize", true);
    write_groups(model, set_object(config, "config_groups"));
    nib_write_kv_cache_scheme(model, config);
    append_renamed_floats(model, nib_list_floats(model, config, "ignore"));
    return NIB_OK;
}

// ---- Traits ----------------------------------------------------------------------------------

const struct traits nib_compressed_tensors_traits = {
    .name = "compressed-tensors",
    .methods = {{"compressed-tensors", read_settings, NULL},
                {"compressed_tensors, sparseml", read_settings, "sparseml"}},
    .suffixes =
        {{".weight_packed", NIB_CODES, PROOF_ANYWHERE},
         {".weight_scale", NIB_SCALES, PROOF_ANYWHERE},
         {".weight_zero_point", NIB_ZEROS, PROOF_ANYWHERE},
         {".weight_global_scale", NIB_GLOBAL_SCALE, PROOF_ANYWHERE},
         {".weight_g_idx", NIB_G_IDX, PROOF_ANYWHERE},
         {".weight_shape", NIB_SHAPE, PROOF_ANYWHERE},
         // Stacked experts are a parameter of their own, whose name stands where "weight" would.
         {"_packed", NIB_CODES, NO_PROOF},
         {"_scale", NIB_SCALES, NO_PROOF},
         {"_zero_point", NIB_ZEROS, NO_PROOF},
         {"_global_scale", NIB_GLOBAL_SCALE, NO_PROOF},
         {"_g_idx", NIB_G_IDX, NO_PROOF},
         {"_shape", NIB_SHAPE, NO_PROOF}},
    .omits_zeros = true,
    .target = "compressed-tensors",
    .write = write_settings,
    .static_scales = {"fp8-*", "input_global_scale", .rank = 1},
};
