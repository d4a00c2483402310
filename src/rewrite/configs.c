// Reads and writes config.json, and writes the files in which some conventions repeat their part of
// it.
#include "conventions/json_text.h"
#include "conventions/names.h"
#include "rewrite/description.h"
#include "runtime/numbers.h"

#include <linkhash.h>

static json_object *parse(const char *text) { return nib_json_parse_config(text).value; }

static nib_status keep_member(struct job *job, json_object *object, const char *key,
                              const char **text) {
    json_object *value = json_object_object_get(object, key);
    if (json_object_is_type(value, json_type_string))
        NEED(*text = nib_pool_print(&job->pool, "%s", json_object_get_string(value)));
    return NIB_OK;
}

// NOLINTNEXTLINE(misc-no-recursion): NIB_MAX_CONFIG_DEPTH bounds it
static nib_status add_model_types(struct job *job, json_object *config) {
    if (!json_object_is_type(config, json_type_object)) return NIB_OK;
    const char *type = NULL;
    TRY(keep_member(job, config, "model_type", &type));
    if (type) NEED(APPEND(&job->pool, &job->model_types, const char *, type));
    json_object_object_foreach(config, key, part) {
        if (key) TRY(add_model_types(job, part));
    }
    return NIB_OK;
}

nib_status nib_read_model(struct job *job) {
    json_object *config = parse(job->config->text ? job->config->text : "{}");
    NEED(config);
    nib_status status = add_model_types(job, config);
    json_object *text = json_object_object_get(config, "text_config");
    if (status == NIB_OK) status = keep_member(job, text, "model_type", &job->text_type);
    if (status == NIB_OK) status = keep_member(job, config, "torch_dtype", &job->dtype);
    if (status == NIB_OK) status = keep_member(job, config, "dtype", &job->dtype);
    json_object_put(config);
    return status;
}

// Takes over `document`, which may be NULL for lack of memory.
static nib_status write_document(struct job *job, const char *name, json_object *document) {
    int style = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
    const char *json = document ? nib_json_print(document, style) : NULL;
    const char *text = json ? nib_pool_print(&job->pool, "%s\n", json) : NULL;
    json_object_put(document);
    NEED(text);
    return nib_folder_add(&job->folder, name, text, strlen(text));
}

// Adds or replaces a member. Returns false for lack of memory.
static bool set_member(json_object *object, const char *key, const char *json) {
    json_object *value = parse(json);
    if (value && json_object_object_add(object, key, value) == 0) return true;
    json_object_put(value);
    return false;
}

// `quantization` is NULL if no layer is written anew.
static nib_status write_config(struct job *job, const char *quantization) {
    static const char *const STALE[] = {"quantization_config", "quantization",
                                        "compression_config"};
    json_object *config = parse(job->config->text ? job->config->text : "{}");
    NEED(config);
    json_object *inner = json_object_object_get(config, "text_config");
    for (size_t i = 0; i < COUNT(STALE) && !job->keeps_config; i++) {
        json_object_object_del(config, STALE[i]);
        if (json_object_is_type(inner, json_type_object)) json_object_object_del(inner, STALE[i]);
    }
    bool is_whole = !quantization || set_member(config, STALE[0], quantization);
    if (job->loading == LOADING_AS_BF16) // under its new name and its old
        is_whole = is_whole && set_member(config, "dtype", "\"bfloat16\"") &&
                   set_member(config, "torch_dtype", "\"bfloat16\"");
    if (is_whole) return write_document(job, "config.json", config);
    json_object_put(config);
    return NIB_OUT_OF_MEMORY;
}

nib_status nib_write_configs(struct job *job) {
    struct text text = {.pool = &job->pool}, modelopt_file = text;
    TRY(nib_describe_output(job, &text, &modelopt_file));
    if (modelopt_file.data)
        TRY(write_document(job, "hf_quant_config.json", parse(modelopt_file.data)));
    if (text.data && is_among(job->convention, "gptq*"))
        TRY(write_document(job, "quantize_config.json", parse(text.data)));
    return write_config(job, text.data);
}
