#include "checkpoint/pattern.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NESTING = 16, MOST_DEPTH = 256, UNBOUNDED = 1 << 20 };

// ---- Syntax ----------------------------------------------------------------------------------

static const char *end_of_atom(const char *at, int nesting);

// The '|', ')' or NUL that ends an alternative, or NULL if it is malformed.
static const char *end_of_branch(const char *at, int nesting) {
    while (at && *at && *at != '|' && *at != ')') at = end_of_atom(at, nesting);
    return at;
}

static const char *end_of_branches(const char *at, int nesting) {
    at = end_of_branch(at, nesting);
    while (at && *at == '|') at = end_of_branch(at + 1, nesting);
    return at;
}

static const char *end_of_character(const char *at) {
    if (*at != '\\') return *at ? at + 1 : NULL;
    return at[1] && (!isalnum((unsigned char)at[1]) || strchr("dDwWsS", at[1])) ? at + 2 : NULL;
}

static const char *group_body(const char *at) {
    if (at[1] != '?') return at + 1;
    return at[2] && strchr(":=!", at[2]) ? at + 3 : NULL;
}

static const char *end_of_atom(const char *at, int nesting) {
    if (*at == '(') {
        at = nesting < MOST_NESTING ? end_of_branches(group_body(at), nesting + 1) : NULL;
        return at && *at == ')' ? at + 1 : NULL;
    }
    if (*at != '[') return end_of_character(at);
    at += 1 + (at[1] == '^');
    do at = end_of_character(at);
    while (at && *at != ']');
    return at ? at + 1 : NULL;
}

struct repeat {
    long least, most;
};

// Reads the repetition, if any, that follows an atom. A lazy one matches the same texts.
static const char *read_repeat(const char *at, struct repeat *repeat) {
    *repeat = (struct repeat){1, 1};
    if (*at && strchr("*+?", *at)) {
        *repeat = (struct repeat){*at == '+', *at == '?' ? 1 : UNBOUNDED};
        return at + 1 + (at[1] == '?');
    }
    const char *close = *at == '{' ? at + 1 + strspn(at + 1, "0123456789,") : at;
    if (*close != '}' || close - at < 2) return at;
    char *next = NULL;
    repeat->least = repeat->most = strtol(at + 1, &next, 10);
    if (*next == ',') repeat->most = next + 1 == close ? UNBOUNDED : strtol(next + 1, NULL, 10);
    return close + 1 + (close[1] == '?');
}

const char *nib_pattern_check(const char *pattern) {
    if (strlen(pattern) >= MOST_PATTERN_BYTES) return "it is past the limit of 4095 bytes";
    const char *end = end_of_branches(pattern, 0);
    if (!end || *end) return "it is malformed, or has syntax that nibblas does not read";
    for (const char *at = pattern; *at;) {
        if (strchr("*+?", *at)) return "it repeats nothing";
        if (*at == '(' || *at == '|') {
            at = *at == '(' ? group_body(at) : at + 1;
            continue;
        }
        struct repeat repeat;
        at = read_repeat(end_of_atom(at, 0), &repeat);
    }
    return NULL;
}

bool nib_pattern_is_literal(const char *pattern, char name[MOST_PATTERN_BYTES]) {
    const char *at = pattern + (*pattern == '^');
    for (; *at && !strchr(".^$*+?{[(|", *at); at++) {
        if (*at == '\\' && isalnum((unsigned char)at[1])) return false;
        at += *at == '\\';
        *name++ = *at;
    }
    *name = '\0';
    return strcmp(at, "$") == 0;
}

void nib_pattern_needle(const char *pattern, char needle[MOST_PATTERN_BYTES]) {
    char run[MOST_PATTERN_BYTES];
    size_t length = 0, longest = 0;
    *needle = '\0';
    if (*end_of_branch(pattern, 0) == '|') return;
    for (const char *at = pattern; *at;) {
        struct repeat repeat;
        const char *end = end_of_atom(at, 0);
        bool plain = *at == '\\' ? !isalnum((unsigned char)at[1]) : !strchr(".^$[(", *at);
        at = read_repeat(end, &repeat);
        run[length] = end[-1];
        length = plain && at == end ? length + 1 : 0;
        if (length <= longest) continue;
        longest = length;
        memcpy(needle, run, length);
        needle[length] = '\0';
    }
}

// ---- Matching --------------------------------------------------------------------------------

static bool character_matches(const char *at, char c) {
    if (*at != '\\') return *at == c;
    bool digit = c >= '0' && c <= '9';
    switch (tolower((unsigned char)at[1])) {
    case 'd': return digit == (at[1] == 'd');
    case 'w': return (isalnum((unsigned char)c) || c == '_') == (at[1] == 'w');
    case 's': return (isspace((unsigned char)c) != 0) == (at[1] == 's');
    default: return at[1] == c;
    }
}

// For an atom that takes one character.
static bool atom_matches(const char *at, char c) {
    if (!c || *at == '.') return c && c != '\n';
    if (*at != '[') return character_matches(at, c);
    bool negated = at[1] == '^', found = false;
    at += 1 + negated;
    do {
        const char *next = end_of_character(at);
        if (next[0] == '-' && next[1] != ']') {
            at = end_of_character(next + 1);
            found |= c >= next[-1] && c <= at[-1];
        } else {
            found |= character_matches(at, c);
            at = next;
        }
    } while (*at != ']');
    return found != negated;
}

struct matcher {
    const char *text;
    int64_t budget;
    int depth;
};

static bool spend(struct matcher *matcher, int64_t steps) {
    matcher->budget -= steps;
    return matcher->budget >= 0;
}

// A group that is being matched, and so what comes after the end of its alternative.
struct turn {
    const char *body, *after, *text;
    struct repeat repeat;
    long done;
    const struct turn *outer;
};

static bool match(struct matcher *matcher, const char *at, const char *text,
                  const struct turn *turn);

static bool match_branches(struct matcher *matcher, const char *at, const char *text,
                           const struct turn *turn) {
    while (!match(matcher, at, text, turn)) {
        const char *end = end_of_branch(at, 0);
        matcher->budget -= end - at;
        if (*end != '|') return false;
        at = end + 1;
    }
    return true;
}

// Takes another turn through a group, or leaves it.
static bool match_group(struct matcher *matcher, const struct turn *last, const char *text) {
    struct turn turn = *last;
    turn.text = text;
    turn.done++;
    bool enough = last->done >= last->repeat.least;
    if (enough && match(matcher, last->after, text, last->outer)) return true;
    if (last->done >= last->repeat.most || (enough && text == last->text)) return false;
    return match_branches(matcher, last->body, text, &turn);
}

static bool match_sequence(struct matcher *matcher, const char *at, const char *text,
                           const struct turn *turn) {
    while (*at && *at != '|' && *at != ')') {
        struct repeat repeat;
        const char *after = read_repeat(end_of_atom(at, 0), &repeat);
        int64_t cost = after - at;
        if (!spend(matcher, cost)) return false;

        if (*at == '(' && at[1] == '?' && at[2] != ':') {
            if (match_branches(matcher, at + 3, text, NULL) != (at[2] == '=')) return false;
        } else if (*at == '(') {
            return match_group(matcher,
                               &(struct turn){group_body(at), after, NULL, repeat, 0, turn}, text);
        } else if (*at == '^' || *at == '$') {
            if (*at == '^' ? text != matcher->text : *text != '\0') return false;
        } else {
            for (long taken = 0;; taken++, text++) {
                if (taken == repeat.most) break;
                if (taken >= repeat.least && match(matcher, after, text, turn)) return true;
                if (!atom_matches(at, *text) || !spend(matcher, cost)) return false;
            }
        }
        at = after;
    }
    return !turn || match_group(matcher, turn, text);
}

static bool match(struct matcher *matcher, const char *at, const char *text,
                  const struct turn *turn) {
    if (matcher->depth == MOST_DEPTH) matcher->budget = -1;
    if (!spend(matcher, 1)) return false;
    matcher->depth++;
    bool matched = match_sequence(matcher, at, text, turn);
    matcher->depth--;
    return matched;
}

bool nib_pattern_matches(const char *pattern, const char *text, int64_t *budget) {
    struct matcher matcher = {text, *budget, 0};
    bool matched = match_branches(&matcher, pattern, text, NULL);
    *budget = matcher.budget;
    return matched;
}
