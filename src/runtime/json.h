// Parses, builds and prints JSON documents, with json-c.
#ifndef NIB_RUNTIME_JSON_H
#define NIB_RUNTIME_JSON_H

#include "runtime/pool.h"

#include <json_object.h>
#include <json_tokener.h>
#include <linkhash.h>

struct parsed {
    json_object *value; // the caller's to put; NULL after an error
    enum json_tokener_error error;
    size_t end; // the bytes that were read
};

// As Python does, it takes Infinity and NaN, and the last of two equal keys. It fails only for lack
// of memory.
nib_status nib_json_parse(const char *text, struct parsed *parsed);

// NULL if there is no such member, or it is null.
static inline json_object *nib_member(json_object *object, const char *key) {
    return json_object_object_get(object, key);
}

enum { JSON_FOR_PEOPLE = JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED };

// NULL when out of memory. The text lasts until the value is printed again, or put.
const char *nib_json_print(json_object *value, int style);

// ---- Building --------------------------------------------------------------------------------

// An object or array within a document. A lack of memory sets the document's flag, so only the
// finished document needs checking.
struct json {
    json_object *value;
    bool *failed;
};

// Takes over `value`, and gives it back as a part of the document. An array ignores the key.
// A key, a string or a value that is NULL stands for a lack of memory, here and below.
struct json nib_json_add(struct json parent, const char *key, json_object *value);

// Puts the document, and gives its text, or NULL if memory ran out at any time.
const char *nib_json_finish(struct json document, int style, struct pool *pool);

// A value that prints as this text, which is JSON and must outlast it.
json_object *nib_json_verbatim(const char *text);

static inline struct json set_object(struct json object, const char *key) {
    return nib_json_add(object, key, json_object_new_object());
}

static inline struct json set_array(struct json object, const char *key) {
    return nib_json_add(object, key, json_object_new_array_ext(2));
}

static inline void set_string(struct json object, const char *key, const char *value) {
    nib_json_add(object, key, value ? json_object_new_string(value) : NULL);
}

static inline void set_integer(struct json object, const char *key, int64_t value) {
    nib_json_add(object, key, json_object_new_int64(value));
}

static inline void set_flag(struct json object, const char *key, bool value) {
    nib_json_add(object, key, json_object_new_boolean(value));
}

static inline void set_null(struct json object, const char *key) {
    *object.failed |= !object.value || json_object_object_add(object.value, key, NULL) != 0;
}

static inline struct json append_array(struct json array) { return set_array(array, NULL); }

static inline void append_string(struct json array, const char *value) {
    set_string(array, NULL, value);
}

static inline void append_integer(struct json array, int64_t value) {
    set_integer(array, NULL, value);
}

#endif
