// Builds JSON as text.
#ifndef NIB_REWRITE_TEXT_H
#define NIB_REWRITE_TEXT_H

#include "runtime/pool.h"

struct text {
    struct pool *pool;
    char *data; // NULL until something is added
    size_t length, capacity;
    bool failed; // for lack of memory; adding more then does nothing
};

__attribute__((format(printf, 2, 3))) void nib_text_add(struct text *text, const char *format, ...);

// Adds a comma, unless an array or object has just begun.
void nib_text_next(struct text *text);

// Adds the next element or key: a string, which is `literal` between two parts that need no
// escapes. In a regular expression, `literal` matches only itself.
void nib_text_string(struct text *text, const char *literal);
void nib_text_regex(struct text *text, const char *before, const char *literal, const char *after);

#endif
