#include "json_watch.h"

#include "process_heap.h"

#include <dlfcn.h>

#pragma GCC visibility push(default)
#include <json_object.h>
#include <json_tokener.h>
#pragma GCC visibility pop

static int64_t failures;

int64_t failures_in_json_trees(void) { return failures; }

// The body of a function that stands in for json-c's.
#define WATCH(function, ...)                                                                       \
    static __typeof__(function) *real;                                                             \
    if (!real) real = (__typeof__(function) *)dlsym(RTLD_NEXT, #function);                         \
    int64_t before = failed_allocations();                                                         \
    __auto_type result = real(__VA_ARGS__);                                                        \
    failures += failed_allocations() - before;                                                     \
    return result

json_object *json_tokener_parse_ex(json_tokener *tok, const char *str, int len) {
    WATCH(json_tokener_parse_ex, tok, str, len);
}

int json_object_object_add(json_object *obj, const char *key, json_object *val) {
    WATCH(json_object_object_add, obj, key, val);
}
