// Argument checks that the public calls share. Each resolves defaults as it goes.
#ifndef NIB_OPS_CHECKS_H
#define NIB_OPS_CHECKS_H

#include "ops/regions.h"
#include "runtime/backend.h"
#include "runtime/context.h"
#include "runtime/numbers.h"
#include "runtime/options.h"

#include <inttypes.h>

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

#endif
