#include "runtime/context.h"

nib_status nib_allocate(nib_context *context, size_t bytes, void **memory) {
    *memory = context->allocator.allocate(context->allocator.state, bytes, CACHE_LINE);
    return *memory ? NIB_OK : FAIL(context, NIB_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
}

nib_status nib_reserve_scratch(nib_context *context, size_t bytes) {
    REQUIRE_CONTEXT(context);
    if (bytes <= context->scratch_bytes) return NIB_OK;
    // Releasing first keeps the peak down, and lets an allocator with one block hand it out again.
    if (context->scratch) context->allocator.release(context->allocator.state, context->scratch);
    context->scratch_bytes = 0;
    TRY(nib_allocate(context, bytes, &context->scratch));
    context->scratch_bytes = bytes;
    return NIB_OK;
}
