// Reads a JSON object one member at a time, with json-c parsing each key and each field.
//
// Given a whole document, json-c would keep the last of two equal keys without a word, cut a key
// at an escaped NUL, and build a tree of up to a few hundred times the size of the text.
#ifndef NIB_CONTAINER_JSON_READER_H
#define NIB_CONTAINER_JSON_READER_H

#include "container/mapping.h"

#include <json_object.h>

struct json_reader {
    nib_context *context;
    const struct mapping *mapping;
    const char *next, *end;
    struct json_tokener *tokener;
    json_object *field; // what nib_json_field read last
};

// Must read the member's value, with nib_json_object or nib_json_field.
typedef nib_status member_reader(struct json_reader *reader, const char *key, void *state);

// Reads `size` bytes of a file, from `offset`, as one object.
nib_status nib_json_document(nib_context *context, const struct mapping *mapping, size_t offset,
                             size_t size, member_reader *read_member, void *state);

// Reads the next value, which must be an object without duplicate keys. `name` is for messages.
nib_status nib_json_object(struct json_reader *reader, const char *name, member_reader *read_member,
                           void *state);

// Reads the next value whole, into `reader->field`.
nib_status nib_json_field(struct json_reader *reader);

// Reads the next value, which must be a string without NUL. It lasts until the next read.
nib_status nib_json_string(struct json_reader *reader, const char *name, const char **string);

// The next character that is not white space, or NUL at the end.
char nib_json_peek(struct json_reader *reader);

#define MALFORMED(reader, ...)                                                                     \
    FAIL_IN((reader)->context, (reader)->mapping->path, NIB_BAD_FILE, __VA_ARGS__)

#endif
