// The settings of GPTQ and AWQ.
#include "conventions/settings.h"

#include <stdlib.h>
#include <string.h>

struct grid {
    int64_t bits, group;
    bool symmetric, act_order, is_signed, in_order;
};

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

static bool is_awq(const struct settings *settings) {
    return strcmp(settings->config->convention, "awq") == 0;
}

// Reads the members that an object has, on top of `grid`.
static nib_status read_recipe(struct settings *settings, json_object *object, struct grid *grid,
                              struct recipe *recipe) {
    bool awq = is_awq(settings);
    TRY(read_grid(settings, object, grid));
    if (awq && grid->bits == 8)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "the weights have 8 bits, but nibblas reads AWQ only at 4");
    recipe->dialect.needs_order = !awq && grid->act_order && grid->group != -1;
    recipe->dialect.other_sign = grid->is_signed;
    recipe->dialect.other_order = grid->in_order;
    return nib_name_integers(settings, grid->symmetric && !awq ? NIB_ZERO_NONE : NIB_ZERO_POINT,
                             grid->bits, grid->group, recipe);
}

// The first key that matches a module wins. One that begins "-:" leaves it as floats.
static nib_status read_overrides(struct settings *settings, json_object *dynamic,
                                 struct grid usual) {
    int64_t rank = 0;
    json_object_object_foreach(dynamic, key, value) {
        if (strncmp(key, "-:", 2) == 0) continue;
        struct grid grid = usual;
        struct recipe recipe = {0}, *added = NULL;
        TRY(nib_read_object(settings, dynamic, key, &value));
        TRY(nib_add_override(settings, read_recipe(settings, value, &grid, &recipe), &recipe,
                             &added));
        TRY(nib_add_pattern(settings, added, key + (strncmp(key, "+:", 2) == 0 ? 2 : 0), rank++));
    }
    return NIB_OK;
}

// Quark's AWQ is signed where it is symmetric, and need not have AWQ's order.
static nib_status read_quark_packing(struct settings *settings, json_object *object,
                                     struct grid *grid) {
    int order = -1;
    bool has_zero_points = true;
    TRY(nib_read_choice(settings, object, "pack_method", "reorder, order", &order));
    if (order < 0) return NIB_OK;
    TRY(nib_read_flag(settings, object, "zero_point", &has_zero_points));
    grid->is_signed = !has_zero_points;
    grid->in_order = order == 1;
    if (grid->is_signed || grid->in_order) settings->config->dialect = "quark";
    return NIB_OK;
}

static nib_status read_grids(struct settings *settings, json_object *object) {
    // Without "sym", the zero points are read as they are stored, which is never wrong.
    struct grid grid = {.group = is_awq(settings) ? 128 : -1};
    json_object *dynamic = NULL;
    if (!nib_member(object, "w_bit")) TRY(nib_require_member(settings, object, "bits"));
    TRY(nib_require_blank(settings, object, "rotation"));
    if (is_awq(settings)) TRY(read_quark_packing(settings, object, &grid));
    struct recipe usual = {.fallback = true};
    TRY(read_recipe(settings, object, &grid, &usual));
    TRY(nib_add_recipe(settings, &usual, NULL));
    TRY(nib_read_object(settings, object, "dynamic", &dynamic));
    return dynamic ? read_overrides(settings, dynamic, grid) : NIB_OK;
}

// Whether the producer is GPTQModel 0.9 or later.
static bool subtracts_from_words(const char *producers) {
    static const char NAME[] = "gptqmodel:";
    const char *version = producers ? strstr(producers, NAME) : NULL;
    if (!version) return false;
    char *rest = NULL;
    return strtol(version + strlen(NAME), &rest, 10) > 0 ||
           (*rest == '.' && strtol(rest + 1, NULL, 10) >= 9);
}

nib_status nib_read_gptq(struct settings *settings, json_object *object) {
    static const char VERSIONS[] = "gptq, gptq_v2";
    int version = 0;
    settings->config->convention = "gptq";
    TRY(nib_require_blank(settings, object, "is_marlin_format"));
    const char *key = nib_member(object, "checkpoint_format") ? "checkpoint_format" : "format";
    TRY(nib_read_choice(settings, object, key, VERSIONS, &version));
    if (version) settings->config->convention = "gptq-v2";
    const char *producers = NULL;
    TRY(nib_read_text(nib_member(nib_member(object, "meta"), "quantizer"), &producers));
    settings->zeros_borrow = subtracts_from_words(producers);
    return read_grids(settings, object);
}

nib_status nib_read_awq(struct settings *settings, json_object *object) {
    settings->config->convention = "awq";
    TRY(nib_read_choice(settings, object, "version", "gemm", NULL));
    TRY(nib_read_choice(settings, object, "format", "gemm", NULL));
    TRY(nib_read_choice(settings, object, "checkpoint_format", "gemm", NULL));
    if (nib_find_choice("llm-awq", json_object_get_string(nib_member(object, "backend"))) == 0)
        return nib_refuse_member(settings, object, "backend", "AutoAWQ's layout");
    return read_grids(settings, object);
}
