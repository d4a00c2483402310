// json-c's parser and printer, made to report a lack of memory. Left alone, the versions before
// 0.17 carry on without what they could not store, and may then crash on a missing key.
#ifndef NIB_CONVENTIONS_JSON_TEXT_H
#define NIB_CONVENTIONS_JSON_TEXT_H

#include <json_object.h>
#include <json_tokener.h>
#include <stdbool.h>

struct parsed {
    json_object *value; // the caller's to put
    enum json_tokener_error error;
    size_t end; // the bytes that were read
    bool out_of_memory;
};

// Reads the value that some bytes begin with.
struct parsed nib_json_parse_value(json_tokener *tokener, const char *text, size_t bytes);

// Reads a configuration. As Python does, it takes Infinity and NaN, and the last of two equal keys.
struct parsed nib_json_parse_config(const char *text);

// NULL when out of memory. The text lasts until the value is printed again, or put.
const char *nib_json_print(json_object *value, int style);

#endif
