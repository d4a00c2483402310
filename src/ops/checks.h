// Argument checks that the public calls share. Each resolves defaults as it goes.
#ifndef NIB_OPS_CHECKS_H
#define NIB_OPS_CHECKS_H

#include "runtime/backend.h"
#include "runtime/context.h"
#include "runtime/numbers.h"
#include "runtime/options.h"

#include <inttypes.h>

// Without a context there is nowhere to leave a message.
#define REQUIRE_CONTEXT(context)                                                                   \
    do {                                                                                           \
        if (!(context)) return NIB_INVALID_ARGUMENT;                                               \
    } while (0)

#define REQUIRE_POINTER(context, pointer) REQUIRE(context, pointer, #pointer " is NULL")

// Rows of bytes that a call reads or writes.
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

// Its size allows for aligning it, so it ends that much sooner.
static inline struct region weight_region(const nib_weight *weight) {
    return array_region("the weight", weight->memory, (int64_t)weight->bytes - CACHE_LINE);
}

// A weight serves only the back end and the device that packed it.
static inline nib_status check_weight(nib_context *context, const char *name,
                                      const nib_weight *weight) {
    REQUIRE(context, weight, "%s is NULL", name);
    REQUIRE(context, weight->backend == context->backend,
            "%s was packed by the %s back end, but the context's is %s", name,
            weight->backend->name, context->backend->name);
    REQUIRE(context, weight->device == context->device,
            "%s is on device %d, but the context is on device %d", name, weight->device,
            context->device);
    return NIB_OK;
}

// How many values of an array can be checked: none, if it is on a device.
static inline int64_t readable(const nib_context *context, const void *array, int64_t count) {
    return array && context->backend->on_host ? count : 0;
}

nib_status nib_check_apart(nib_context *context, struct region output, const struct region *others,
                           size_t count);

// Between `least` and `most`. Past `most` the value is well formed, but unsupported.
nib_status nib_check_count(nib_context *context, const char *name, int64_t count, int64_t least,
                           int64_t most);

nib_status nib_check_dtype(nib_context *context, const char *name, nib_dtype dtype);

enum { ANY = -1 };

// `rows` and `columns` may be ANY.
nib_status nib_check_matrix(nib_context *context, const char *name, const nib_matrix *given,
                            int64_t rows, int64_t columns, nib_matrix *matrix);

// Gives the regions of the ids and of the weights.
nib_status nib_check_routing(nib_context *context, const nib_routing *routing, bool with_weights,
                             struct region regions[2]);

// How much of a nib_quantized a call goes on to use. Each depth includes those before it.
enum view_depth {
    VIEW_SHAPE,    // the format and the sizes
    VIEW_GROUPS,   // the values of g_idx
    VIEW_PLANES,   // the pointers and strides
    VIEW_CONTENTS, // the values of the zero points
};

nib_status nib_check_view(nib_context *context, const nib_quantized *given, enum view_depth depth,
                          struct view *view);

// As VIEW_PLANES, for a view whose g_idx is still to be written.
nib_status nib_check_unwritten_view(nib_context *context, const nib_quantized *given,
                                    struct view *view);

// Points a view's planes into an arena. The codes come first, so their pointer is the arena's.
struct arena;
void nib_take_planes(struct arena *arena, const struct view *view, nib_quantized *quantized);

enum { VIEW_REGIONS = 5 };

void nib_view_regions(const struct view *view, struct region regions[VIEW_REGIONS]);

#endif
