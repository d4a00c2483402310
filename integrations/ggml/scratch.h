// Memory that grows to the most that has been asked of it.
#ifndef NIB_GGML_SCRATCH_H
#define NIB_GGML_SCRATCH_H

#include <stdlib.h>

struct scratch {
    void *memory;
    size_t bytes;
};

// NULL if memory ran out. What it held is lost.
static inline void *reserve(struct scratch *scratch, size_t bytes) {
    if (bytes <= scratch->bytes) return scratch->memory;
    free(scratch->memory);
    scratch->memory = malloc(bytes);
    scratch->bytes = scratch->memory ? bytes : 0;
    return scratch->memory;
}

#endif
