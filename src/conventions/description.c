#include "conventions/description.h"

#include <ctype.h>

// ---- Short names -----------------------------------------------------------------------------

// `formats` leads from each ending of a name to the format of its modules, or to this.
static const char SEVERAL[] = "several";

static nib_status add_endings(struct lh_table *formats, const struct module *module) {
    const char *format = module->group ? module->group->format_name : "float";
    for (const char *ending = module->name; *ending; ending++) {
        if (ending > module->name && ending[-1] != '.') continue;
        struct lh_entry *known = lh_table_lookup_entry(formats, ending);
        if (!known)
            NEED(lh_table_insert(formats, ending, format) == 0);
        else if (!same(lh_entry_v(known), format))
            known->v = SEVERAL;
    }
    return NIB_OK;
}

static const char *shorten(struct lh_table *formats, const char *name) {
    const char *ending = last_part(name, '.');
    for (const char *part = ending; part > name; part--)
        if (part[-1] == '.' && isdigit((unsigned char)*part)) ending = part;
    void *format = NULL;
    while (ending[strspn(ending, "0123456789.")] == '\0' ||
           (lh_table_lookup_ex(formats, ending, &format) && format == SEVERAL)) {
        if (ending == name) return NULL;
        do ending--;
        while (ending > name && ending[-1] != '.');
    }
    return ending;
}

static nib_status shorten_names(struct lh_table *formats, const struct description *model) {
    struct module *lists[] = {model->quantized, model->floats};
    for (int i = 0; i < 2; i++)
        for (struct module *module = lists[i]; module->name; module++)
            TRY(add_endings(formats, module));
    for (int i = 0; i < 2; i++)
        for (struct module *module = lists[i]; module->name; module++)
            module->short_name = shorten(formats, module->name);
    return NIB_OK;
}

nib_status nib_write_settings(const char *convention, struct description *model,
                              struct json config) {
    struct lh_table *formats = lh_kchar_table_new(64, NULL);
    NEED(formats);
    nib_status status = shorten_names(formats, model);
    lh_table_free(formats);
    model->traits = nib_traits_of(convention);
    return status == NIB_OK ? model->traits->write(model, config) : status;
}

// ---- For writers -----------------------------------------------------------------------------

struct json nib_list_floats(const struct description *model, struct json object, const char *key) {
    struct json names = set_array(object, key);
    if (!model->has_quantized_head) append_string(names, "lm_head");
    if (model->tied_head) append_string(names, model->tied_head);
    for (const struct module *module = model->floats; module->name; module++)
        if (!is_among(module->name, "lm_head *embed_tokens")) append_string(names, module->name);
    return names;
}

bool nib_needs_short_name(const struct description *model, const struct module *module) {
    return model->is_renamed && !module->is_embedding &&
           !(model->float_tower && module->is_in_tower);
}

// A dot before its number keeps block 1 from matching block 11.
const char *nib_substring_for(const struct module *module) {
    const char *name = module->short_name;
    return !name ? module->name : name - (name > module->name && isdigit((unsigned char)*name));
}

const char *nib_regex(struct pool *pool, const char *before, const char *literal,
                      const char *after) {
    if (!literal || !after) return NULL;
    char *regex = nib_pool_take(pool, strlen(before) + 2 * strlen(literal) + strlen(after) + 1, 1);
    if (!regex) return NULL;
    char *end = stpcpy(regex, before);
    for (; *literal; literal++) {
        if (strchr("\\.^$*+?()[]{}|", *literal)) *end++ = '\\';
        *end++ = *literal;
    }
    stpcpy(end, after);
    return regex;
}
