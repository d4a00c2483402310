#include "runtime/json.h"

#include <errno.h>
#include <nibblas/checkpoint.h>
#include <string.h>

nib_status nib_json_parse(const char *text, struct parsed *parsed) {
    json_tokener *tokener = json_tokener_new_ex(NIB_MAX_CONFIG_DEPTH + 1);
    NEED(tokener);
    parsed->value = json_tokener_parse_ex(tokener, text, -1);
    parsed->error = json_tokener_get_error(tokener);
    parsed->end = json_tokener_get_parse_end(tokener);
    json_tokener_free(tokener);
    return NIB_OK;
}

// json-c leaves out what it has no memory to print, and only errno tells. malloc may also set that
// and then succeed, so there is a second attempt.
const char *nib_json_print(json_object *value, int style) {
    for (int attempt = 0; attempt < 2; attempt++) {
        errno = 0;
        const char *text =
            json_object_to_json_string_ext(value, style | JSON_C_TO_STRING_NOSLASHESCAPE);
        if (errno != ENOMEM) return text;
    }
    return NULL;
}

struct json nib_json_add(struct json parent, const char *key, json_object *value) {
    bool is_added = false;
    if (value && json_object_is_type(parent.value, json_type_array))
        is_added = json_object_array_add(parent.value, value) == 0;
    else if (value && parent.value && key)
        is_added = json_object_object_add(parent.value, key, value) == 0;
    if (!is_added) json_object_put(value);
    *parent.failed |= !is_added;
    return (struct json){is_added ? value : NULL, parent.failed};
}

const char *nib_json_finish(struct json document, int style, struct pool *pool) {
    const char *text = *document.failed ? NULL : nib_json_print(document.value, style);
    if (text) text = nib_pool_copy(pool, text);
    json_object_put(document.value);
    return text;
}

json_object *nib_json_verbatim(const char *text) {
    json_object *value = text ? json_object_new_boolean(true) : NULL;
    if (value)
        json_object_set_serializer(value, json_object_userdata_to_json_string, (void *)text, NULL);
    return value;
}
