// The names and regular expressions with which settings choose layers. PCRE2 matches them as
// Python's re.match would.
#ifndef NIB_CONVENTIONS_PATTERN_H
#define NIB_CONVENTIONS_PATTERN_H

#include "runtime/blame.h"

// What some sets of patterns share, and their limits. Begin with only `context` set.
struct matcher {
    nib_context *context;
    int64_t steps;         // left for matching; the caller grants them
    size_t compiled_bytes; // taken so far
    struct engine *engine;
};

// Begin with zeros. Of the members that match a name, the lowest rank wins.
struct pattern_set {
    struct lh_table *names;
    struct pattern *patterns;
};

static const int64_t NO_RANK = INT64_MAX;

nib_status nib_set_add_name(struct pattern_set *set, const char *name, int64_t rank);

// Alternatives that spell out one whole name are added as names, so a list of any length is quick.
// NIB_UNSUPPORTED leaves only the reason in the context.
nib_status nib_set_add_pattern(struct matcher *matcher, struct pattern_set *set,
                               const char *pattern, int64_t rank);

// Both lower `rank` to that of a better match: among the names, or among the other patterns.
void nib_set_look_up(const struct pattern_set *set, const char *name, int64_t *rank);
nib_status nib_set_match(struct matcher *matcher, const struct pattern_set *set, const char *name,
                         int64_t *rank);

void nib_close_set(struct pattern_set *set);
void nib_close_matcher(struct matcher *matcher); // after its sets

#endif
