// The regular expressions with which configurations name layers, matched as Python's re.match does.
//
// The C library's lack Perl's syntax, and nothing bounds their time or memory. These have classes,
// groups, alternatives, repetition, anchors and lookahead, and every step draws on a budget.
#ifndef NIB_CHECKPOINT_PATTERN_H
#define NIB_CHECKPOINT_PATTERN_H

#include <stdbool.h>
#include <stdint.h>

enum { MOST_PATTERN_BYTES = 4096 };

// Returns NULL, or why the pattern cannot be used.
const char *nib_pattern_check(const char *pattern);

// Whether a checked pattern matches one whole name and nothing else. If so, `name` receives it.
bool nib_pattern_is_literal(const char *pattern, char name[MOST_PATTERN_BYTES]);

// The longest text that every match of a checked pattern holds, which may be empty. Looking for it
// rules out most names at a fraction of the cost of matching.
void nib_pattern_needle(const char *pattern, char needle[MOST_PATTERN_BYTES]);

// Whether a checked pattern matches the start of `text`. The answer counts only if the budget has
// not become negative.
bool nib_pattern_matches(const char *pattern, const char *text, int64_t *budget);

#endif
