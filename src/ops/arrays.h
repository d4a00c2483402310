// Steps on plain arrays, for the layouts, the conventions and the checkpoint library. They check
// nothing, and all but nib_permute need a context on the host. They are inline because the
// checkpoint library links only to the core's public symbols.
#ifndef NIB_OPS_ARRAYS_H
#define NIB_OPS_ARRAYS_H

#include "runtime/backend.h"
#include "runtime/context.h"
#include "runtime/permutation.h"
#include "runtime/transpose.h"

static inline nib_status nib_require_host(nib_context *context) {
    if (context->backend->on_host) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED, "this call needs a CPU context, not a %s one",
                context->backend->name);
}

// On the calling thread, and so in its rounding mode.
static inline void nib_convert_floats(const nib_context *context, void *to, nib_dtype to_dtype,
                                      const void *from, nib_dtype from_dtype, int64_t count) {
    context->backend->convert_floats(context, to, to_dtype, from, from_dtype, count);
}

// The largest magnitude, as the bits of an f32. `finite_only` passes over infinities and NaNs.
static inline int32_t nib_largest_bits(const nib_context *context, const void *values,
                                       nib_dtype dtype, int64_t count, bool finite_only) {
    return context->backend->largest_magnitude(context, values, dtype, count, finite_only);
}

// The extent is that of `from`. With AWQ, N is a multiple of 8 and K is even.
static inline void nib_transpose(const nib_context *context, enum transposing kind, nib_plane to,
                                 nib_plane from, struct extent extent) {
    context->backend->transpose(context, &(struct transpose_job){kind, to, from, extent});
}

static inline enum transposing transposing_floats(nib_dtype dtype) {
    return dtype == NIB_F32 ? TRANSPOSE_WORDS : TRANSPOSE_HALVES;
}

// On the host it takes no scratch, and cannot fail.
static inline nib_status nib_permute(nib_context *context, const struct permutation *permutation) {
    return context->backend->permute(context, permutation);
}

static inline size_t nib_reorder_scratch(const nib_context *context, const struct side *to) {
    return context->backend->reorder_scratch(context, to);
}

// Permutes the first expert of 4-bit or 8-bit codes, with column k of `to` taken from column
// order[k]. Both sides have the same columns.
static inline void nib_reorder_columns(const nib_context *context,
                                       const struct permutation *permutation, const int32_t *order,
                                       uint8_t *scratch) {
    context->backend->reorder_columns(context, permutation, order, scratch);
}

#endif
