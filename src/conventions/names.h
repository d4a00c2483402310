// Taking names apart, and matching them against lists.
#ifndef NIB_CONVENTIONS_NAMES_H
#define NIB_CONVENTIONS_NAMES_H

#include <fnmatch.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static inline bool same(const char *one, const char *other) { return strcmp(one, other) == 0; }

static inline bool ends_with(const char *text, const char *ending) {
    size_t length = strlen(text), ending_length = strlen(ending);
    return length >= ending_length && same(text + length - ending_length, ending);
}

// fnmatch is slow in a UTF-8 locale, and most patterns already fail at their first plain run.
static inline bool matches_pattern(const char *name, char *pattern) {
    char *run = pattern + (*pattern == '*'), *end = run + strcspn(run, "*?["), wildcard = *end;
    *end = '\0';
    bool could_match =
        run == pattern ? strncmp(name, run, (size_t)(end - run)) == 0 : strstr(name, run) != NULL;
    *end = wildcard;
    return could_match && fnmatch(pattern, name, 0) == 0;
}

// Whether `name` matches one of the shell patterns in `list`, which spaces separate.
static inline bool is_among(const char *name, const char *list) {
    while (*list) {
        char pattern[64];
        size_t length = strcspn(list, " ");
        memcpy(pattern, list, length);
        pattern[length] = '\0';
        if (matches_pattern(name, pattern)) return true;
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

// Whether a file is named as one of several shards, as "model-00001-of-00003.safetensors" is.
static inline bool is_one_of_several(const char *file) {
    return is_among(last_part(file, '/'), "*-[0-9]*-of-[0-9]*.safetensors") &&
           strtol(last_part(file, '-'), NULL, 10) > 1;
}

#endif
