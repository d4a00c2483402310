#include "json.h"

#include "output.h"

#include <math.h>
#include <string.h>

static void need(bool has_memory) {
    if (!has_memory) DIE(EXIT_TROUBLE, "out of memory");
}

static json_object *made(json_object *value) {
    need(value);
    return value;
}

static json_object *add(json_object *parent, const char *key, json_object *value) {
    need(
        !(key ? json_object_object_add(parent, key, value) : json_object_array_add(parent, value)));
    return value;
}

const char *json_text(json_object *value) {
    const char *text = json_object_to_json_string_ext(value, JSON_C_TO_STRING_SPACED |
                                                                 JSON_C_TO_STRING_NOSLASHESCAPE);
    need(text);
    return text;
}

json_object *new_object(void) { return made(json_object_new_object()); }

json_object *add_object(json_object *parent, const char *key) {
    return add(parent, key, new_object());
}

json_object *add_array(json_object *parent, const char *key) {
    return add(parent, key, made(json_object_new_array()));
}

void add_string(json_object *parent, const char *key, const char *value) {
    add(parent, key, value ? made(json_object_new_string(value)) : NULL);
}

void add_integer(json_object *parent, const char *key, int64_t value) {
    add(parent, key, made(json_object_new_int64(value)));
}

void add_number(json_object *parent, const char *key, double value) {
    struct phrase digits = phrase("%.6g", value);
    add(parent, key, isfinite(value) ? made(json_object_new_double_s(value, digits.text)) : NULL);
}

void add_boolean(json_object *parent, const char *key, bool value) {
    add(parent, key, made(json_object_new_boolean(value)));
}

void add_finished(json_object *array, json_object *element) {
    char *text = strdup(json_text(element));
    need(text);
    json_object_put(element);
    json_object_set_serializer(add(array, NULL, made(json_object_new_boolean(true))),
                               json_object_userdata_to_json_string, text,
                               json_object_free_userdata);
}

void print_json(json_object *document) {
    print_json_text(json_text(document));
    json_object_put(document);
}
