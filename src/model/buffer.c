#include "model/buffer.h"

nib_status nib_grow(nib_context *context, struct buffer *buffer, size_t bytes) {
    if (bytes <= buffer->bytes) return NIB_OK;
    nib_drop(context, buffer);
    buffer->memory = context->allocator.allocate(context->allocator.state, bytes, CACHE_LINE);
    if (!buffer->memory)
        return FAIL(context, NIB_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
    buffer->bytes = bytes;
    return NIB_OK;
}

void nib_drop(nib_context *context, struct buffer *buffer) {
    if (buffer->memory) context->allocator.release(context->allocator.state, buffer->memory);
    *buffer = (struct buffer){0};
}
