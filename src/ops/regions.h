// The memory that a call reads or writes, so that it can refuse an output which overlaps an input.
#ifndef NIB_OPS_REGIONS_H
#define NIB_OPS_REGIONS_H

#include "runtime/backend.h"
#include "runtime/context.h"

// Evenly spaced rows of bytes. The name is for messages.
struct region {
    const char *name;
    const void *data;
    int64_t rows, row_bytes, stride;
};

static inline struct region array_region(const char *name, const void *data, int64_t bytes) {
    return (struct region){name, data, data ? 1 : 0, bytes, bytes};
}

// Empty for a null matrix.
static inline struct region matrix_region(const char *name, const nib_matrix *matrix) {
    if (!matrix) return (struct region){.name = name};
    int64_t bytes = dtype_bytes(matrix->dtype);
    return (struct region){name, matrix->data, matrix->rows, matrix->columns * bytes,
                           matrix->stride * bytes};
}

// A weight's bytes include a cache line for aligning it, which may lie before its start.
static inline struct region weight_region(const nib_weight *weight) {
    return array_region("the weight", weight->memory, (int64_t)weight->bytes - CACHE_LINE);
}

nib_status nib_check_apart(nib_context *context, struct region output, const struct region *others,
                           size_t count);

#endif
