#include "rewrite/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static bool make_room(struct text *text, size_t more) {
    size_t needed = text->length + more + 1;
    if (needed > text->capacity && !text->failed) {
        char *data = nib_pool_take(text->pool, 2, needed);
        if (data && text->data) memcpy(data, text->data, text->length);
        *text = (struct text){text->pool, data, text->length, 2 * needed, !data};
    }
    return !text->failed;
}

void nib_text_add(struct text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (!make_room(text, length)) return;
    va_start(arguments, format);
    (void)vsnprintf(text->data + text->length, length + 1, format, arguments);
    va_end(arguments);
    text->length += length;
}

void nib_text_next(struct text *text) {
    if (text->data && !strchr("[{:", text->data[text->length - 1])) nib_text_add(text, ",");
}

static void add_escaped(struct text *text, const char *literal, const char *special) {
    for (; *literal; literal++) {
        if (strchr(special, *literal)) nib_text_add(text, "\\\\");
        if (*literal == '"' || *literal == '\\' || (unsigned char)*literal < ' ')
            nib_text_add(text, "\\u%04x", *literal);
        else if (make_room(text, 1))
            text->data[text->length++] = *literal;
    }
}

void nib_text_string(struct text *text, const char *literal) {
    nib_text_next(text);
    nib_text_add(text, "\"");
    add_escaped(text, literal, "");
    nib_text_add(text, "\"");
}

void nib_text_regex(struct text *text, const char *before, const char *literal, const char *after) {
    nib_text_next(text);
    nib_text_add(text, "\"%s", before);
    add_escaped(text, literal, "\\.^$*+?()[]{}|");
    nib_text_add(text, "%s\"", after);
}
