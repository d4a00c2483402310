// The settings of GPTQ.
#include "conventions/gptq/settings.h"

// ---- Reading ---------------------------------------------------------------------------------

// Reads the members that an object has, on top of `grid`.
static nib_status read_grid(struct settings *settings, json_object *object, struct grid *grid) {
    TRY(nib_read_choice(settings, object, "pack_dtype", "int32, torch.int32", NULL));
    TRY(nib_require_blank(settings, object, "adapter"));
    TRY(nib_read_integer(settings, object, "w_bit", &grid->bits));
    TRY(nib_read_integer(settings, object, "bits", &grid->bits));
    TRY(nib_read_integer(settings, object, "q_group_size", &grid->group));
    TRY(nib_read_integer(settings, object, "group_size", &grid->group));
    TRY(nib_read_flag(settings, object, "sym", &grid->symmetric));
    return nib_read_flag(settings, object, "desc_act", &grid->act_order);
}

// The first key that matches a module wins. One that begins "-:" leaves it as floats.
static nib_status read_overrides(struct settings *settings, json_object *dynamic, struct grid usual,
                                 grid_namer *name) {
    int64_t rank = 0;
    json_object_object_foreach(dynamic, key, value) {
        if (strncmp(key, "-:", 2) == 0) continue;
        struct grid grid = usual;
        struct scheme scheme = {0}, *added = NULL;
        TRY(nib_read_object(settings, dynamic, key, &value));
        nib_status status = read_grid(settings, value, &grid);
        if (status == NIB_OK) status = name(settings, &grid, &scheme);
        TRY(nib_add_override(settings, status, &scheme, &added));
        TRY(nib_add_pattern(settings, added, key + (strncmp(key, "+:", 2) == 0 ? 2 : 0), rank++));
    }
    return NIB_OK;
}

nib_status nib_read_grids(struct settings *settings, json_object *object, struct grid defaults,
                          grid_namer *name) {
    struct grid grid = defaults;
    struct scheme usual = {0};
    json_object *dynamic = NULL;
    if (!nib_member(object, "w_bit")) TRY(nib_require_member(settings, object, "bits"));
    TRY(nib_require_blank(settings, object, "rotation"));
    TRY(read_grid(settings, object, &grid));
    TRY(name(settings, &grid, &usual));
    TRY(nib_add_fallback(settings, usual));
    TRY(nib_read_object(settings, object, "dynamic", &dynamic));
    return dynamic ? read_overrides(settings, dynamic, grid, name) : NIB_OK;
}

static nib_status name_grid(struct settings *settings, const struct grid *grid,
                            struct scheme *scheme) {
    scheme->dialect.needs_order = grid->act_order && grid->group != -1;
    scheme->dialect.planar =
        grid->dialect.planar && (grid->bits == 3 || grid->bits == 5 || grid->bits == 6);
    scheme->dialect.skewed_zeros = grid->dialect.skewed_zeros && grid->bits == 3;
    // Today's GPTQModel misreads them too, so a copy will not do.
    if (scheme->dialect.skewed_zeros) settings->config->dialect = "gptqmodel before 7.0";
    return nib_name_integers(settings, grid->symmetric ? NIB_ZERO_NONE : NIB_ZERO_POINT, grid->bits,
                             grid->group, scheme);
}

// Whether the producer is GPTQModel, in this version or a later one.
static bool is_gptqmodel_from(const char *producers, long major, long minor) {
    static const char NAME[] = "gptqmodel:";
    const char *version = producers ? strstr(producers, NAME) : NULL;
    if (!version) return false;
    char *rest = NULL;
    long found = strtol(version + strlen(NAME), &rest, 10);
    return found > major || (found == major && *rest == '.' && strtol(rest + 1, NULL, 10) >= minor);
}

nib_status nib_read_gptq(struct settings *settings, json_object *object) {
    static const char VERSIONS[] = "gptq, gptq_v2, gptq_p";
    enum { V1, V2, PLANAR };
    int version = V1;
    settings->config->convention = "gptq";
    TRY(nib_require_blank(settings, object, "is_marlin_format"));
    const char *key = nib_member(object, "checkpoint_format") ? "checkpoint_format" : "format";
    TRY(nib_read_choice(settings, object, key, VERSIONS, &version));
    if (version != V1) settings->config->convention = "gptq-v2";
    if (version == PLANAR) settings->config->dialect = "gptq_p";
    const char *producers = NULL;
    TRY(nib_read_text(nib_member(nib_member(object, "meta"), "quantizer"), &producers));
    settings->zeros_borrow = is_gptqmodel_from(producers, 0, 9);
    nib_dialect dialect = {.planar = version == PLANAR,
                           .skewed_zeros = version == V1 && settings->zeros_borrow &&
                                           !is_gptqmodel_from(producers, 7, 0)};
    // Without "sym", the zero points are read as they are stored, which is never wrong.
    return nib_read_grids(settings, object, (struct grid){.group = -1, .dialect = dialect},
                          name_grid);
}

// ---- Writing ---------------------------------------------------------------------------------

void nib_write_grid(struct json object, const nib_format *format) {
    set_integer(object, "bits", format->bits);
    set_integer(object, "group_size", format->block_columns ? format->block_columns : -1);
}

static bool is_symmetric(const struct config_group *group) {
    return group->format.zero == NIB_ZERO_NONE;
}

static void write_format(struct json object, const struct config_group *group) {
    nib_write_grid(object, &group->format);
    set_flag(object, "sym", is_symmetric(group));
}

// transformers ignores `dynamic`, and swaps the modules whose names end as these do. vLLM looks for
// them within its own names, and for a joined projection's parts even where they are stored as one.
static void list_quantized(const struct description *model, struct json names) {
    for (const struct module *module = model->quantized; module->name; module++) {
        if (!module->is_single_expert) append_string(names, nib_substring_for(module));
        if (!ends_with(module->name, ".gate_up_proj")) continue;
        int parent = parent_length(module->name);
        append_string(names, nib_pool_print(model->pool, "%.*sgate_proj", parent, module->name));
        append_string(names, nib_pool_print(model->pool, "%.*sup_proj", parent, module->name));
    }
}

// vLLM matches overrides against the module that it runs a layer in, under its own name for it.
static void write_override(const struct description *model, struct json dynamic,
                           const struct module *module) {
    struct pool *pool = model->pool;
    const char *name = model->is_renamed && module->short_name ? module->short_name : module->name;
    const char *start = name > module->name ? "+:.*[.]" : "+:";
    write_format(set_object(dynamic, nib_regex(pool, start, name, "$")), module->group);

    int experts = module->experts_length - (int)(name - module->name);
    if (experts <= 0 && !module->fused_into) return;
    const char *parent =
        nib_pool_print(pool, "%.*s", experts > 0 ? experts : parent_length(name), name);
    const char *end = experts > 0 ? "$" : nib_pool_print(pool, "(%s)$", module->fused_into);
    write_format(set_object(dynamic, nib_regex(pool, start, parent, end)), module->group);
}

static nib_status write_settings(const struct description *model, struct json config) {
    // transformers reads the zero points of all layers or of none, as the usual format says.
    const struct config_group *usual = model->groups;
    bool has_act_order = false;
    for (size_t i = 0; i < model->group_count; i++) {
        if (is_symmetric(usual) && !is_symmetric(&model->groups[i])) usual = &model->groups[i];
        has_act_order |= model->groups[i].has_act_order;
    }
    set_string(config, "quant_method", "gptq");
    set_string(config, "checkpoint_format", model->traits == &nib_gptq_traits ? "gptq" : "gptq_v2");
    write_format(config, usual);
    set_string(config, "block_name_to_quantize", "");
    list_quantized(model, append_array(set_array(config, "modules_in_block_to_quantize")));
    set_flag(config, "desc_act", has_act_order);
    set_flag(config, "lm_head", model->has_quantized_head);

    struct json dynamic = set_object(config, "dynamic");
    for (const struct module *module = model->floats; module->name; module++)
        if (!module->is_embedding && !module->is_head)
            set_object(dynamic, nib_regex(model->pool, "-:", module->name, "$"));
    for (const struct module *module = model->quantized; module->name; module++)
        if (module->group != usual) write_override(model, dynamic, module);

    nib_json_add(model->files, "quantize_config.json", json_object_get(config.value));
    return NIB_OK;
}

// ---- Traits ----------------------------------------------------------------------------------

const struct traits nib_gptq_traits = {
    .name = "gptq",
    .methods = {{"gptq", nib_read_gptq, NULL},
                {"gptq_marlin, auto_gptq", nib_read_gptq, "gptq_marlin"}},
    .home = IN_QUANTIZE_CONFIG,
    .keys = "*",
    .suffixes = {{".qweight", NIB_CODES, PROOF_ANYWHERE},
                 {".scales", NIB_SCALES, PROOF_HERE},
                 {".qzeros", NIB_ZEROS, PROOF_ANYWHERE},
                 {".g_idx", NIB_G_IDX, PROOF_ANYWHERE}},
    .code_axes = PACKED_INPUTS_BY_OUTPUTS,
    .target = "gptq",
    .for_zero_points = &nib_gptq_v2_traits, // the first version cannot store one of 0
    .write = write_settings,
    .loaders_differ = true,
    .holds_conv1d = true,
};

const struct traits nib_gptq_v2_traits = {
    .name = "gptq-v2",
    .suffixes = {{".scales", NIB_SCALES, PROOF_HERE}},
    .code_axes = PACKED_INPUTS_BY_OUTPUTS,
    .write = write_settings,
    .holds_conv1d = true,
};
