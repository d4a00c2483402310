// json-c 0.16 does not survive every lack of memory. Its parser drops what it cannot store, and may
// then crash, so no allocation fails there. It also leaks a key that it cannot add to an object.
#ifndef TESTS_STRESS_JSON_WATCH_H
#define TESTS_STRESS_JSON_WATCH_H

#include <stdint.h>

// How many allocations have failed while json-c was adding a member.
int64_t failures_in_json_trees(void);

#endif
