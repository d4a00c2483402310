// Every public call that allocates or uses threads, in a form that a test can repeat and compare.
#ifndef TESTS_STRESS_CALLS_H
#define TESTS_STRESS_CALLS_H

#include "scene.h"

// What one thread needs of its own.
struct caller {
    const struct scene *scene;
    nib_context *context; // for the test to set
    struct workload workload;
    char folder[PATH_MAX], output[PATH_MAX + 8]; // the output lies in the folder
    uint8_t *room;
    int64_t room_bytes, room_used;
    uint64_t bits;
};

struct caller new_caller(const struct scene *scene);

// What a call works on.
enum subject { ARRAYS, FLOAT_MODEL, QUANTIZED_MODEL };

struct call {
    const char *name;
    nib_status (*run)(struct caller *caller, const struct call *call);
    enum subject subject;
    int variety;
    enum { NO_FILES, OPENS, WRITES } files; // to write `caller->output`, a call opens its model too
};

// NULL past the last.
const struct call *call_at(size_t index);

// Leaves a hash of what the call gave in `caller->bits`. It asserts nothing and allocates nothing
// itself, and it releases all that it was given.
nib_status make_call(struct caller *caller, const struct call *call);

// Hashes the names and contents of all that lies in the caller's folder.
uint64_t folder_bits(const struct caller *caller);

// Both of the above, and then removes the output. Zero means that the call failed.
uint64_t call_bits(struct caller *caller, const struct call *call);

#endif
