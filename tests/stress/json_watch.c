#include "json_watch.h"

#include "process_heap.h"

#include <dlfcn.h>

#pragma GCC visibility push(default)
#include <json_object.h>
#include <json_tokener.h>
#pragma GCC visibility pop

static int64_t failures;

int64_t failures_in_json_trees(void) { return failures; }

// Declares `real`, which is the function of json-c that this one stands in for.
#define FIND_REAL(function)                                                                        \
    static __typeof__(function) *real;                                                             \
    if (!real) real = (__typeof__(function) *)dlsym(RTLD_NEXT, #function)

json_object *json_tokener_parse_ex(json_tokener *tok, const char *str, int len) {
    FIND_REAL(json_tokener_parse_ex);
    spare_allocations(true);
    json_object *value = real(tok, str, len);
    spare_allocations(false);
    return value;
}

int json_object_object_add(json_object *obj, const char *key, json_object *val) {
    FIND_REAL(json_object_object_add);
    int64_t before = failed_allocations();
    int result = real(obj, key, val);
    failures += failed_allocations() - before;
    return result;
}
