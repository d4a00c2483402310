#include "container/json_reader.h"

#include "runtime/json.h"

#include <nibblas/checkpoint.h>
#include <string.h>

static nib_status syntax_error(const struct json_reader *reader, const char *reason) {
    return MALFORMED(reader, "invalid JSON at byte %td: %s", reader->next - reader->mapping->bytes,
                     reason);
}

static nib_status past_limit(const struct json_reader *reader, int limit, const char *unit) {
    return FAIL_IN(reader->context, reader->mapping->path, NIB_UNSUPPORTED,
                   "the field at byte %td is past the limit of %d %s",
                   reader->next - reader->mapping->bytes, limit, unit);
}

char nib_json_peek(struct json_reader *reader) {
    for (; reader->next < reader->end; reader->next++) {
        char next = *reader->next;
        if (next != ' ' && next != '\t' && next != '\n' && next != '\r') return next;
    }
    return '\0';
}

static bool consume(struct json_reader *reader, char wanted) {
    if (nib_json_peek(reader) != wanted) return false;
    reader->next++;
    return true;
}

// The closing quote of a string of ASCII without escapes, or NULL.
static const char *end_of_plain_string(const struct json_reader *reader) {
    for (const char *at = reader->next + 1; at < reader->end; at++) {
        if (*at == '"') return at;
        if (*at < ' ' || *at > '~' || *at == '\\') break;
    }
    return NULL;
}

nib_status nib_json_field(struct json_reader *reader) {
    json_object_put(reader->field);
    bool is_string = nib_json_peek(reader) == '"';
    // Most of a header is such strings, and json-c would make a new locale to parse each one.
    const char *quote = is_string ? end_of_plain_string(reader) : NULL;
    if (quote) {
        reader->field =
            json_object_new_string_len(reader->next + 1, (int)(quote - reader->next - 1));
        reader->next = quote + 1;
        return reader->field ? NIB_OK : NIB_OUT_OF_MEMORY;
    }

    ptrdiff_t left = reader->end - reader->next;
    bool limited = !is_string && left > NIB_MAX_FIELD_BYTES;
    json_tokener_reset(reader->tokener);
    reader->field = json_tokener_parse_ex(reader->tokener, reader->next,
                                          limited ? NIB_MAX_FIELD_BYTES : (int)left);
    enum json_tokener_error error = json_tokener_get_error(reader->tokener);
    if (error == json_tokener_error_depth)
        return past_limit(reader, NIB_MAX_FIELD_DEPTH, "levels of nesting");
    if (error == json_tokener_continue && limited)
        return past_limit(reader, NIB_MAX_FIELD_BYTES, "bytes");

    reader->next += json_tokener_get_parse_end(reader->tokener);
    if (error == json_tokener_continue) return syntax_error(reader, "the text ends too soon");
    if (error != json_tokener_success) return syntax_error(reader, json_tokener_error_desc(error));
    return NIB_OK;
}

nib_status nib_json_string(struct json_reader *reader, const char *name, const char **string) {
    TRY(nib_json_field(reader));
    const char *text = reader->field ? json_object_get_string(reader->field) : "null";
    NEED(text);
    if (!json_object_is_type(reader->field, json_type_string))
        return MALFORMED(reader, QUOTED " must be a string, not %.60s", name, text);
    if (strlen(text) != (size_t)json_object_get_string_len(reader->field))
        return MALFORMED(reader, "the string that begins " QUOTED " holds a NUL", text);
    *string = text;
    return NIB_OK;
}

// Adds the next key to `keys`, an object that serves as a set and keeps the key alive.
static nib_status read_key(struct json_reader *reader, json_object *keys, const char **key) {
    if (nib_json_peek(reader) != '"') return syntax_error(reader, "expected a quoted key");
    TRY(nib_json_string(reader, "key", key));
    if (json_object_object_get_ex(keys, *key, NULL))
        return MALFORMED(reader, "duplicate key " QUOTED, *key);
    NEED(json_object_object_add_ex(keys, *key, reader->field,
                                   JSON_C_OBJECT_ADD_KEY_IS_NEW | JSON_C_OBJECT_KEY_IS_CONSTANT) ==
         0);
    reader->field = NULL;
    return consume(reader, ':') ? NIB_OK : syntax_error(reader, "expected ':'");
}

static nib_status read_members(struct json_reader *reader, json_object *keys,
                               member_reader *read_member, void *state) {
    if (consume(reader, '}')) return NIB_OK;
    do {
        const char *key = NULL;
        TRY(read_key(reader, keys, &key));
        TRY(read_member(reader, key, state));
    } while (consume(reader, ','));
    return consume(reader, '}') ? NIB_OK : syntax_error(reader, "expected ',' or '}'");
}

nib_status nib_json_object(struct json_reader *reader, const char *name, member_reader *read_member,
                           void *state) {
    if (!consume(reader, '{')) return MALFORMED(reader, QUOTED " must be a JSON object", name);
    json_object *keys = json_object_new_object();
    NEED(keys);
    nib_status status = read_members(reader, keys, read_member, state);
    json_object_put(keys);
    return status;
}

static nib_status read_document(struct json_reader *reader, member_reader *read_member,
                                void *state) {
    if (nib_json_peek(reader) != '{') return syntax_error(reader, "expected '{'");
    TRY(nib_json_object(reader, "", read_member, state));
    nib_json_peek(reader);
    return reader->next == reader->end ? NIB_OK : syntax_error(reader, "text follows the object");
}

nib_status nib_json_document(nib_context *context, const struct mapping *mapping, size_t offset,
                             size_t size, member_reader *read_member, void *state) {
    if (size == 0) return FAIL_IN(context, mapping->path, NIB_BAD_FILE, "the JSON text is empty");
    if (size > NIB_MAX_HEADER_BYTES)
        return FAIL_IN(context, mapping->path, NIB_UNSUPPORTED,
                       "%zu bytes of JSON are past the limit of %d", size, NIB_MAX_HEADER_BYTES);

    struct json_reader reader = {
        .context = context,
        .mapping = mapping,
        .next = mapping->bytes + offset,
        .end = mapping->bytes + offset + size,
        .tokener = json_tokener_new_ex(NIB_MAX_FIELD_DEPTH + 1), // the innermost value counts too
    };
    NEED(reader.tokener);
    json_tokener_set_flags(reader.tokener, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8 |
                                               JSON_TOKENER_ALLOW_TRAILING_CHARS);
    nib_status status = read_document(&reader, read_member, state);
    json_object_put(reader.field);
    json_tokener_free(reader.tokener);
    return status;
}
