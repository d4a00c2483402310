// The settings of AWQ.
#include "conventions/gptq/settings.h"

// ---- Reading ---------------------------------------------------------------------------------

static nib_status name_grid(struct settings *settings, const struct grid *grid,
                            struct scheme *scheme) {
    if (grid->bits != 4)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the weights have %lld bits, but nibblas reads AWQ only at 4",
                             (long long)grid->bits);
    scheme->dialect = grid->dialect;
    return nib_name_integers(settings, NIB_ZERO_POINT, grid->bits, grid->group, scheme);
}

// Quark's AWQ is signed where it is symmetric, and need not have AWQ's order.
static nib_status read_quark_packing(struct settings *settings, json_object *object,
                                     nib_dialect *dialect) {
    int order = -1;
    bool has_zero_points = true;
    TRY(nib_read_choice(settings, object, "pack_method", "reorder, order", &order));
    if (order < 0) return NIB_OK;
    TRY(nib_read_flag(settings, object, "zero_point", &has_zero_points));
    *dialect = (nib_dialect){.other_sign = !has_zero_points, .other_order = order == 1};
    if (dialect->other_sign || dialect->other_order) settings->config->dialect = "quark";
    return NIB_OK;
}

static nib_status read_settings(struct settings *settings, json_object *object) {
    struct grid defaults = {.group = 128};
    TRY(nib_read_choice(settings, object, "version", "gemm", NULL));
    TRY(nib_read_choice(settings, object, "format", "gemm", NULL));
    TRY(nib_read_choice(settings, object, "checkpoint_format", "gemm", NULL));
    if (nib_find_choice("llm-awq", json_object_get_string(nib_member(object, "backend"))) == 0)
        return nib_refuse_member(settings, object, "backend", "AutoAWQ's layout");
    TRY(read_quark_packing(settings, object, &defaults.dialect));
    return nib_read_grids(settings, object, defaults, name_grid);
}

static nib_status read_awq_or_gptq(struct settings *settings, json_object *object) {
    return (nib_member(object, "zero_point") ? read_settings : nib_read_gptq)(settings, object);
}

// ---- Writing ---------------------------------------------------------------------------------

static nib_status write_settings(const struct description *model, struct json config) {
    const struct config_group *groups = model->groups;
    if (model->group_count > 1)
        return FAIL_IN(model->context, groups[1].first_layer, NIB_UNSUPPORTED,
                       "it is %s and others are %s, but awq has one format for a whole model",
                       groups[1].format_name, groups[0].format_name);
    set_string(config, "quant_method", "awq");
    set_string(config, "version", "gemm");
    set_flag(config, "zero_point", true);
    nib_write_grid(config, &groups[0].format);

    // transformers takes these for patterns, and vLLM for parts of names.
    struct json floats = nib_list_floats(model, config, "modules_to_not_convert");
    if (model->is_renamed)
        append_string(floats, nib_pool_print(model->pool, ".*(%s)$", model->head_names));
    if (model->float_tower)
        append_string(floats, nib_pool_print(model->pool, ".*(%s).*", model->float_tower));
    for (const struct module *module = model->floats; module->name; module++)
        if (nib_needs_short_name(model, module)) append_string(floats, nib_substring_for(module));
    return NIB_OK;
}

// ---- Traits ----------------------------------------------------------------------------------

const struct traits nib_awq_traits = {
    .name = "awq",
    .methods = {{"awq", read_settings, NULL},
                {"awq_marlin, auto_awq", read_settings, "awq_marlin"},
                {"moe_wna16", read_awq_or_gptq, "moe_wna16"}},
    .home = IN_QUANTIZE_CONFIG,
    .keys = "w_bit zero_point",
    .suffixes = {{".qweight", NIB_CODES, PROOF_ANYWHERE},
                 {".scales", NIB_SCALES, PROOF_HERE},
                 {".qzeros", NIB_ZEROS, PROOF_ANYWHERE}},
    .code_axes = INPUTS_BY_PACKED_OUTPUTS,
    .target = "awq",
    .write = write_settings,
    .holds_divisors = true,
    .loaders_differ = true,
    .needs_float_head = true,
};
