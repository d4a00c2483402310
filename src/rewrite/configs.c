// Reads and writes config.json, and writes the files in which some conventions repeat their part of
// it.
#include "rewrite/description.h"
#include "runtime/numbers.h"

static nib_status parse_config(const struct job *job, json_object **config) {
    struct parsed parsed;
    TRY(nib_json_parse(job->config->text ? job->config->text : "{}", &parsed));
    NEED(*config = parsed.value);
    return NIB_OK;
}

static nib_status keep_member(struct job *job, json_object *object, const char *key,
                              const char **text) {
    json_object *value = nib_member(object, key);
    if (json_object_is_type(value, json_type_string))
        NEED(*text = nib_pool_copy(&job->pool, json_object_get_string(value)));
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
    json_object *config = NULL;
    TRY(parse_config(job, &config));
    nib_status status = add_model_types(job, config);
    json_object *text = nib_member(config, "text_config");
    if (status == NIB_OK) status = keep_member(job, text, "model_type", &job->text_type);
    if (status == NIB_OK) status = keep_member(job, config, "torch_dtype", &job->dtype);
    if (status == NIB_OK) status = keep_member(job, config, "dtype", &job->dtype);
    json_object *tied = nib_member(config, "tie_word_embeddings");
    job->has_own_head =
        json_object_is_type(tied, json_type_boolean) && !json_object_get_boolean(tied);
    json_object_put(config);
    return status;
}

static void drop_settings(json_object *config) {
    static const char *const KEYS[] = {"quantization_config", "quantization", "compression_config"};
    for (size_t i = 0; i < COUNT(KEYS) && json_object_is_type(config, json_type_object); i++)
        json_object_object_del(config, KEYS[i]);
}

static nib_status write_files(struct job *job, struct json config, struct json files) {
    if (!job->keeps_config) {
        drop_settings(config.value);
        drop_settings(nib_member(config.value, "text_config"));
    }
    TRY(nib_describe_output(job, config, files));
    if (job->loading == LOADING_AS_BF16) { // under its new name and its old
        set_string(config, "dtype", "bfloat16");
        set_string(config, "torch_dtype", "bfloat16");
    }
    nib_json_add(files, "config.json", json_object_get(config.value));
    NEED(!*files.failed);
    json_object_object_foreach(files.value, key, document) {
        const char *name = nib_pool_copy(&job->pool, key);
        const char *json = nib_json_print(document, JSON_FOR_PEOPLE);
        const char *text = json ? nib_pool_print(&job->pool, "%s\n", json) : NULL;
        NEED(name && text);
        TRY(nib_folder_add(&job->folder, name, text, strlen(text)));
    }
    return NIB_OK;
}

nib_status nib_write_configs(struct job *job) {
    bool failed = false;
    struct json config = {NULL, &failed};
    TRY(parse_config(job, &config.value));
    struct json files = {json_object_new_object(), &failed};
    nib_status status = write_files(job, config, files);
    json_object_put(files.value);
    json_object_put(config.value);
    return status;
}
