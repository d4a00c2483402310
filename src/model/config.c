// Finds the quantization settings among a checkpoint's configuration files.
#include "container/foreign.h"
#include "model/layer.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

enum { FIRST_STEPS = 5000000 };

static nib_status keep_text(struct settings *settings, const struct mapping *mapping, char **text) {
    if (mapping->size > NIB_MAX_CONFIG_BYTES)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED, "%zu bytes are past the limit of %d",
                             mapping->size, NIB_MAX_CONFIG_BYTES);
    TRY(nib_refuse_lfs_pointer(settings->context, mapping));
    if (!mapping->size) return MISCONFIGURED(settings, NIB_BAD_FILE, "the file is empty");
    if (memchr(mapping->bytes, '\0', mapping->size))
        return MISCONFIGURED(settings, NIB_BAD_FILE,
                             "the file holds a NUL; if it is UTF-16, save it as UTF-8");
    size_t skipped = nib_byte_order_mark(mapping);
    *text = nib_pool_take(settings->pool, mapping->size - skipped + 1, 1);
    NEED(*text);
    memcpy(*text, mapping->bytes + skipped, mapping->size - skipped);
    return NIB_OK;
}

static nib_status parse(struct settings *settings, const char *text, json_object **object) {
    struct parsed parsed;
    TRY(nib_json_parse(text, &parsed));
    *object = parsed.value;
    enum json_tokener_error error = parsed.error;
    if (error == json_tokener_error_depth)
        return MISCONFIGURED(settings, NIB_UNSUPPORTED,
                             "it is past the limit of %d levels of nesting", NIB_MAX_CONFIG_DEPTH);
    if (error != json_tokener_success || parsed.end < strlen(text))
        return MISCONFIGURED(settings, NIB_BAD_FILE, "invalid JSON at byte %zu: %s", parsed.end,
                             error ? json_tokener_error_desc(error) : "text follows the object");
    if (json_object_is_type(*object, json_type_object)) return NIB_OK;
    return MISCONFIGURED(settings, NIB_BAD_FILE, "the file must hold a JSON object");
}

// Leaves `object` NULL if there is no such file. Put it whatever the result.
static nib_status read_file(struct settings *settings, const char *name, json_object **object,
                            const char **text) {
    char path[PATH_MAX], *kept = NULL;
    const char *folder = settings->config->folder;
    TRY(nib_join(settings->context, folder, strlen(folder), name, path));
    struct stat entry; // a link to nothing is an error, since a download may have been cut short
    if (lstat(path, &entry) != 0 && errno == ENOENT) return NIB_OK;

    const struct mapping *mapping = NULL;
    TRY(nib_add_mapping(settings->context, settings->checkpoint, path, &mapping));
    settings->path = mapping->path;
    TRY(keep_text(settings, mapping, &kept));
    TRY(parse(settings, kept, object));
    if (text) *text = kept;
    return NIB_OK;
}

// Adds the members that `object` lacks. Those that decide how bytes are read must agree.
static nib_status merge(struct settings *settings, json_object *object, json_object *more) {
    if (!json_object_is_type(more, json_type_object)) return NIB_OK;
    json_object_object_foreach(more, key, value) {
        json_object *known = nib_member(object, key);
        if (!known && json_object_object_add(object, key, value) != 0) return NIB_OUT_OF_MEMORY;
        if (!known) json_object_get(value);
        if (known && value && nib_find_choice("bits, group_size, checkpoint_format", key) >= 0 &&
            !json_object_equal(known, value))
            return MISCONFIGURED(
                settings, NIB_BAD_FILE, "\"%s\" is %.40s, but %.40s in config.json", key,
                json_object_to_json_string(value), json_object_to_json_string(known));
    }
    return NIB_OK;
}

// `within` names the member that holds the settings, if the file has it.
static nib_status merge_file(struct settings *settings, json_object *object, const char *name,
                             const char *within) {
    json_object *file = NULL;
    const char *path = settings->path;
    bool had_settings = !nib_is_blank(object);
    nib_status status = read_file(settings, name, &file, NULL);
    json_object *inner = within ? nib_member(file, within) : NULL;
    if (status == NIB_OK) status = merge(settings, object, inner ? inner : file);
    json_object_put(file);
    if (had_settings) settings->path = path;
    return status;
}

static nib_status find_in_model(struct settings *settings, json_object **found) {
    json_object *model = settings->model;
    TRY(nib_read_object(settings, model, "compression_config", found));
    TRY(nib_read_object(settings, nib_member(model, "text_config"), "quantization_config", found));
    return nib_read_object(settings, model, "quantization_config", found);
}

static nib_status read_name(json_object *object, const char **method) {
    return nib_read_text(nib_member(object, "quant_method"), method);
}

// Older files name no method, but their keys tell it.
static const char *method_by_keys(json_object *object) {
    if (nib_member(object, "load_in_4bit") || nib_member(object, "load_in_8bit"))
        return "bitsandbytes";
    if (nib_member(nib_member(object, "model"), "parameter_groups")) return "inkling2";
    const char *method = nib_method_by_keys(NO_OTHER_HOME, object);
    return method ? method : nib_method_by_keys(IN_HF_QUANT_CONFIG, object);
}

// Mistral's own layout has params.json in place of config.json.
static nib_status merge_params(struct settings *settings, json_object *object) {
    json_object *file = NULL;
    nib_status status = read_file(settings, "params.json", &file, NULL);
    if (status == NIB_OK) status = merge(settings, object, nib_member(file, "quantization"));
    if (status == NIB_OK) status = merge(settings, object, nib_member(file, "quantization_config"));
    json_object_put(file);
    return status;
}

// Gathers the settings in `object`, and leaves `method` NULL if there are none.
static nib_status gather(struct settings *settings, json_object *object, const char **method) {
    json_object *found = NULL, *member = nib_member(settings->model, "quantization");
    TRY(find_in_model(settings, &found));
    *method = nib_method_by_keys(IN_QUANTIZATION_MEMBER, member);
    if (*method) return merge(settings, object, member);
    TRY(merge(settings, object, found));
    TRY(merge(settings, object, nib_member(found, "quantization")));
    if (!settings->model) TRY(merge_params(settings, object));
    TRY(read_name(object, method));
    if (!*method || nib_home_of(*method) == IN_HF_QUANT_CONFIG)
        TRY(merge_file(settings, object, "hf_quant_config.json", "quantization"));
    if (!*method) *method = method_by_keys(object);
    if (*method && nib_home_of(*method) != IN_QUANTIZE_CONFIG) return NIB_OK;

    bool unnamed_in_model = !*method && !nib_is_blank(object);
    TRY(merge_file(settings, object, "quantize_config.json", NULL));
    TRY(merge_file(settings, object, "quant_config.json", NULL));
    if (nib_is_blank(object)) TRY(merge_file(settings, object, "quantization_config.json", NULL));
    TRY(read_name(object, method));
    if (*method || nib_is_blank(object)) return NIB_OK;
    if (unnamed_in_model) return nib_require_member(settings, object, "quant_method");
    *method = nib_method_by_keys(IN_QUANTIZE_CONFIG, object);
    return NIB_OK;
}

static nib_status keep_string(struct settings *settings, const char *text, const char **kept) {
    *kept = text ? nib_pool_copy(settings->pool, text) : NULL;
    return *kept || !text ? NIB_OK : NIB_OUT_OF_MEMORY;
}

static nib_status follow(struct settings *settings, json_object *object) {
    const char *method = NULL;
    TRY(gather(settings, object, &method));
    if (!method) return NIB_OK;
    const char *text = NULL;
    TRY(nib_read_text(object, &text));
    TRY(keep_string(settings, text, &settings->config->quantization));
    return nib_read_method(settings, method, object);
}

nib_status nib_read_settings(struct settings *settings) {
    nib_config *config = settings->config;
    config->convention = "float";
    settings->path = config->folder;
    settings->matcher = (struct matcher){settings->context, .steps = FIRST_STEPS};
    TRY(read_file(settings, "config.json", &settings->model, &config->text));
    TRY(keep_string(settings, json_object_get_string(nib_member(settings->model, "model_type")),
                    &config->model_type));
    json_object *classes = nib_member(settings->model, "architectures");
    if (json_object_is_type(classes, json_type_array))
        TRY(keep_string(settings, json_object_get_string(json_object_array_get_idx(classes, 0)),
                        &config->architecture));

    json_object *object = json_object_new_object();
    if (!object) return NIB_OUT_OF_MEMORY;
    nib_status status = follow(settings, object);
    json_object_put(object);
    return status;
}

void nib_close_settings(struct settings *settings) {
    json_object_put(settings->model);
    for (size_t i = 0; i < settings->scheme_count; i++) nib_close_set(&settings->schemes[i].rules);
    nib_close_matcher(&settings->matcher);
}
