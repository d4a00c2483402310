// A failed allocation shows only in errno. malloc may also set that and then succeed, so whatever
// seems to have failed is tried again.
#include "conventions/json_text.h"

#include <errno.h>
#include <nibblas/checkpoint.h>
#include <string.h>

// A piece ends before json-c can use a key that it failed to copy, and before it can follow an
// object with a number, for which it clears errno.
static size_t piece_end(const char *text, size_t begin, size_t bytes) {
    if (text[0] == '"') return bytes; // a lone string
    for (bool has_object = false; begin + 1 < bytes; begin++) {
        if (text[begin] == '"' || (text[begin] == ',' && has_object)) break;
        has_object |= text[begin] == '}';
    }
    return begin + 1;
}

static struct parsed parse_in_pieces(json_tokener *tokener, const char *text, size_t bytes) {
    struct parsed parsed = {.error = json_tokener_continue};
    json_tokener_reset(tokener);
    while (parsed.error == json_tokener_continue && parsed.end < bytes) {
        size_t end = piece_end(text, parsed.end, bytes);
        errno = 0;
        parsed.value = json_tokener_parse_ex(tokener, text + parsed.end, (int)(end - parsed.end));
        if (errno == ENOMEM) {
            json_object_put(parsed.value);
            return (struct parsed){.end = end, .out_of_memory = true};
        }
        parsed.error = json_tokener_get_error(tokener);
        parsed.end += json_tokener_get_parse_end(tokener);
    }
    return parsed;
}

struct parsed nib_json_parse_value(json_tokener *tokener, const char *text, size_t bytes) {
    for (size_t furthest = 0;;) {
        struct parsed parsed = parse_in_pieces(tokener, text, bytes);
        if (!parsed.out_of_memory || parsed.end <= furthest) return parsed;
        furthest = parsed.end;
    }
}

struct parsed nib_json_parse_config(const char *text) {
    json_tokener *tokener = json_tokener_new_ex(NIB_MAX_CONFIG_DEPTH + 1);
    if (!tokener) return (struct parsed){.out_of_memory = true};
    struct parsed parsed = nib_json_parse_value(tokener, text, strlen(text) + 1);
    json_tokener_free(tokener);
    return parsed;
}

const char *nib_json_print(json_object *value, int style) {
    for (int attempt = 0; attempt < 2; attempt++) {
        errno = 0;
        const char *text = json_object_to_json_string_ext(value, style);
        if (errno != ENOMEM) return text;
    }
    return NULL;
}
