// json-c 0.16 leaks a member that it has no memory to add to an object or an array, and its caller
// never sees the pointer. This tells those failures from the rest.
#ifndef TESTS_STRESS_JSON_WATCH_H
#define TESTS_STRESS_JSON_WATCH_H

#include <stdint.h>

// How many allocations have failed while json-c was parsing, or adding a member.
int64_t failures_in_json_trees(void);

#endif
