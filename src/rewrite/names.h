// Matching names against lists.
#ifndef NIB_REWRITE_NAMES_H
#define NIB_REWRITE_NAMES_H

#include <fnmatch.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

static inline bool same(const char *one, const char *other) { return strcmp(one, other) == 0; }

// Whether `name` matches one of the shell patterns in `list`, which spaces separate.
static inline bool is_among(const char *name, const char *list) {
    while (*list) {
        char pattern[64];
        size_t length = strcspn(list, " ");
        memcpy(pattern, list, length);
        pattern[length] = '\0';
        bool could_match = *pattern == *name || *pattern == '*' || *pattern == '[';
        if (could_match && fnmatch(pattern, name, 0) == 0) return true;
        list += length + (list[length] == ' ');
    }
    return false;
}

// What follows the last `separator`, or all of a name without one.
static inline const char *last_part(const char *name, char separator) {
    const char *found = strrchr(name, separator);
    return found ? found + 1 : name;
}

// The length of a module's name up to and including its last dot, for "%.*s".
static inline int parent_length(const char *name) { return (int)(last_part(name, '.') - name); }

#endif
