// Reads the values of a configuration, and refuses those of the wrong kind.
#include "conventions/settings.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool nib_is_blank(json_object *value) {
    switch (json_object_get_type(value)) {
    case json_type_null: return true;
    case json_type_boolean: return !json_object_get_boolean(value);
    case json_type_object: return json_object_object_length(value) == 0;
    case json_type_array: return json_object_array_length(value) == 0;
    default: return false;
    }
}

nib_status nib_refuse_member(struct settings *settings, json_object *object, const char *key,
                             const char *expected) {
    const char *value =
        json_object_to_json_string_ext(nib_member(object, key), JSON_C_TO_STRING_PLAIN);
    return MISCONFIGURED(settings, NIB_UNSUPPORTED, QUOTED " is %.80s, but nibblas reads only %s",
                         key, value ? value : "?", expected);
}

nib_status nib_read_text(json_object *value, const char **text) {
    *text = !value || json_object_is_type(value, json_type_string)
                ? json_object_get_string(value)
                : nib_json_print(value, JSON_C_TO_STRING_PLAIN);
    return *text || !value ? NIB_OK : NIB_OUT_OF_MEMORY;
}

// Gives NULL for a member that is absent.
static nib_status read_typed(struct settings *settings, json_object *object, const char *key,
                             json_type type, const char *expected, json_object **value) {
    *value = nib_member(object, key);
    if (!*value || json_object_is_type(*value, type)) return NIB_OK;
    return nib_refuse_member(settings, object, key, expected);
}

nib_status nib_read_integer(struct settings *settings, json_object *object, const char *key,
                            int64_t *value) {
    json_object *member = NULL;
    TRY(read_typed(settings, object, key, json_type_int, "an integer", &member));
    if (member) *value = json_object_get_int64(member);
    return NIB_OK;
}

nib_status nib_read_flag(struct settings *settings, json_object *object, const char *key,
                         bool *value) {
    json_object *member = NULL;
    TRY(read_typed(settings, object, key, json_type_boolean, "true or false", &member));
    if (member) *value = json_object_get_boolean(member);
    return NIB_OK;
}

nib_status nib_read_object(struct settings *settings, json_object *object, const char *key,
                           json_object **value) {
    json_object *member = NULL;
    TRY(read_typed(settings, object, key, json_type_object, "an object", &member));
    if (member) *value = member;
    return NIB_OK;
}

int nib_find_choice(const char *choices, const char *text) {
    for (int index = 0; text && *choices; index++) {
        size_t length = strcspn(choices, ",");
        if (strncasecmp(choices, text, length) == 0 && !text[length]) return index;
        choices += length + strspn(choices + length, ", ");
    }
    return -1;
}

nib_status nib_read_choice(struct settings *settings, json_object *object, const char *key,
                           const char *choices, int *index) {
    json_object *member = NULL;
    TRY(read_typed(settings, object, key, json_type_string, choices, &member));
    if (!member) return NIB_OK;
    int found = nib_find_choice(choices, json_object_get_string(member));
    if (found < 0) return nib_refuse_member(settings, object, key, choices);
    if (index) *index = found;
    return NIB_OK;
}

nib_status nib_read_block(struct settings *settings, json_object *object, const char *key,
                          int64_t block[2]) {
    const char *text = NULL;
    char *end = NULL;
    TRY(nib_read_text(nib_member(object, key), &text));
    block[0] = text ? strtoll(text + (*text == '['), &end, 10) : 0;
    block[1] = end && (*end == ',' || *end == 'x') ? strtoll(end + 1, &end, 10) : 0;
    if (block[0] > 0 && block[1] > 0 && end && (!*end || strcmp(end, "]") == 0)) return NIB_OK;
    return nib_refuse_member(settings, object, key, "two positive integers");
}

nib_status nib_require_member(struct settings *settings, json_object *object, const char *key) {
    if (nib_member(object, key)) return NIB_OK;
    return MISCONFIGURED(settings, NIB_BAD_FILE, "the quantization settings lack \"%s\"", key);
}

nib_status nib_require_blank(struct settings *settings, json_object *object, const char *key) {
    if (nib_is_blank(nib_member(object, key))) return NIB_OK;
    return nib_refuse_member(settings, object, key, "checkpoints without it");
}
