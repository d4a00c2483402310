// The settings of AutoRound, whose tensors are those of other conventions.
#include "conventions/settings.h"

struct options {
    json_object *grouped;             // the object that gives the group size
    const char *data_type, *integers; // the second is the convention of its integers
    int64_t bits;
    bool symmetric;
};

static nib_status name_fp8(struct settings *settings, json_object *grouped, struct scheme *scheme) {
    int64_t group = -1;
    scheme->convention = "fp8";
    if (json_object_is_type(nib_member(grouped, "group_size"), json_type_array))
        return nib_name_fp8_blocks(settings, grouped, "group_size", scheme);
    TRY(nib_read_integer(settings, grouped, "group_size", &group));
    if (group > 0)
        return nib_refuse_member(settings, grouped, "group_size", "0, -1 or a block for FP8");
    return name_format(scheme, group ? "fp8-channel" : "fp8-tensor");
}

static nib_status name_scheme(struct settings *settings, const struct options *options,
                              struct scheme *scheme) {
    const char *type = options->data_type;
    if (options->bits == 8 && is_among(type, "fp fp8 fp8_sym fp8_e4m3 block_fp8_sym"))
        return name_fp8(settings, options->grouped, scheme);
    int64_t group = -1;
    TRY(nib_read_integer(settings, options->grouped, "group_size", &group));
    scheme->convention = "compressed-tensors";
    if (is_among(type, "mx_fp*") && group == 32 && (options->bits == 4 || options->bits == 8))
        return name_format(scheme, options->bits == 4 ? "mxfp4" : "mxfp8");
    if (is_among(type, "nv_fp*") && options->bits == 4)
        return nib_name_nvfp4(settings, group, scheme);
    if (!is_among(type, "int int_sym int_asym"))
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "nibblas does not read the data_type " QUOTED
                             " with %lld bits in groups of %lld",
                             type, (long long)options->bits, (long long)group);
    scheme->convention = options->integers;
    bool has_zero_points = !options->symmetric || same(options->integers, "awq");
    return nib_name_integers(settings, has_zero_points ? NIB_ZERO_POINT : NIB_ZERO_NONE,
                             options->bits, group, scheme);
}

// Reads the members that an object has, on top of `options`.
static nib_status read_options(struct settings *settings, json_object *object,
                               struct options *options) {
    if (nib_member(object, "group_size")) options->grouped = object;
    if (nib_member(object, "data_type"))
        TRY(nib_read_text(nib_member(object, "data_type"), &options->data_type));
    TRY(nib_read_integer(settings, object, "bits", &options->bits));
    return nib_read_flag(settings, object, "sym", &options->symmetric);
}

// A key is a layer's name, or a pattern that may match anywhere in one.
static nib_status add_key(struct settings *settings, struct scheme *scheme, const char *key,
                          int64_t rank) {
    if (!strpbrk(key, "*+?^$()[]{}|\\")) return nib_set_add_name(&scheme->rules, key, -1);
    if (!strchr(key, '|') && is_among(key, "^* .[*]*"))
        return nib_add_pattern(settings, scheme, key, rank);
    const char *anywhere = nib_pool_print(settings->pool, ".*(?:%s)", key);
    NEED(anywhere);
    return nib_add_pattern(settings, scheme, anywhere, rank);
}

static nib_status read_overrides(struct settings *settings, json_object *layers,
                                 struct options usual) {
    int64_t rank = 0;
    json_object_object_foreach(layers, key, layer) {
        struct options options = usual;
        struct scheme scheme = {0}, *added = NULL;
        TRY(nib_read_object(settings, layers, key, &layer));
        TRY(read_options(settings, layer, &options));
        if (options.bits >= 16) continue;
        TRY(nib_add_override(settings, name_scheme(settings, &options, &scheme), &scheme, &added));
        TRY(add_key(settings, added, key, rank++));
    }
    return NIB_OK;
}

// Only the packers named after AutoGPTQ store each zero point less one.
static nib_status read_packing(struct settings *settings, json_object *object,
                               const char **integers) {
    const char *key = nib_member(object, "packing_format") ? "packing_format" : "backend";
    const char *packing = NULL;
    TRY(nib_read_text(nib_member(object, key), &packing));
    if (packing && is_among(packing, "*fake *e5m3"))
        return nib_refuse_member(settings, object, key,
                                 "GPTQ's, AWQ's, FP8's and llm_compressor's");
    bool is_v1 = !packing || same(packing, "auto") ||
                 (strstr(packing, "gptq") && !strstr(packing, "gptqmodel"));
    *integers = is_v1 ? "gptq" : strstr(packing, "awq") ? "awq" : "gptq-v2";
    return NIB_OK;
}

static nib_status read_settings(struct settings *settings, json_object *object) {
    struct options options = {.data_type = "int", .symmetric = true};
    struct scheme usual = {0};
    json_object *layers = NULL;
    settings->config->convention = "gptq";
    TRY(nib_require_blank(settings, object, "rotation_config"));
    TRY(nib_require_blank(settings, object, "spinquant_config"));
    TRY(nib_require_blank(settings, object, "hadamard_config"));
    TRY(nib_require_member(settings, object, "bits"));
    TRY(read_packing(settings, object, &options.integers));
    TRY(read_options(settings, object, &options));
    if (options.bits < 16) {
        TRY(name_scheme(settings, &options, &usual));
        TRY(nib_add_fallback(settings, usual));
        settings->config->convention = usual.convention;
    }
    TRY(nib_read_object(settings, object, "extra_config", &layers));
    return layers ? read_overrides(settings, layers, options) : NIB_OK;
}

const struct traits nib_auto_round_traits = {
    .name = "auto-round",
    .methods = {{"auto-round, auto_round, intel/auto-round, inc", read_settings, "auto-round"}},
};
