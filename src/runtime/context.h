// What a call needs from its surroundings: memory, threads, a tier and somewhere to leave errors.
#ifndef NIB_RUNTIME_CONTEXT_H
#define NIB_RUNTIME_CONTEXT_H

#include <nibblas/nibblas.h>

#include <stdio.h>

enum { MESSAGE_BYTES = 512, CACHE_LINE = 64 };

struct nib_context {
    const struct backend *backend;
    const struct tier *tier; // NULL on a GPU
    struct gpu *gpu;         // NULL on the CPU
    int device;
    nib_allocator allocator;        // of the back end's memory: scratch, planes and weights
    nib_allocator host_allocator;   // of the context itself
    nib_parallel_for *parallel_for; // NULL for OpenMP
    void *pool;
    int threads;
    int processors;      // as OpenMP counted them when `threads` was set, which takes a system call
    long openmp_process; // the only process in which it may enter OpenMP; 0 in a forked child
    void *scratch;
    size_t scratch_bytes;
    char message[MESSAGE_BYTES];
};

// Leaves a printf-style message in the context, and evaluates to `status`.
#define FAIL(context, status, ...)                                                                 \
    ((void)snprintf((context)->message, MESSAGE_BYTES, __VA_ARGS__), (status))

// Returns NIB_INVALID_ARGUMENT with a message, unless the condition holds.
#define REQUIRE(context, condition, ...)                                                           \
    do {                                                                                           \
        if (!(condition)) return FAIL(context, NIB_INVALID_ARGUMENT, __VA_ARGS__);                 \
    } while (0)

#define REQUIRE_POINTER(context, pointer) REQUIRE(context, pointer, #pointer " is NULL")

// Without a context there is nowhere to leave a message.
#define REQUIRE_CONTEXT(context)                                                                   \
    do {                                                                                           \
        if (!(context)) return NIB_INVALID_ARGUMENT;                                               \
    } while (0)

// Returns a failing status to the caller.
#define TRY(call)                                                                                  \
    do {                                                                                           \
        nib_status tried = (call);                                                                 \
        if (tried != NIB_OK) return tried;                                                         \
    } while (0)

// Takes cache-aligned memory from the context's allocator.
nib_status nib_allocate(nib_context *context, size_t bytes, void **memory);

#endif
