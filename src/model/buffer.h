// Memory from the context's allocator, which grows on demand.
#ifndef NIB_MODEL_BUFFER_H
#define NIB_MODEL_BUFFER_H

#include "runtime/context.h"

struct buffer {
    void *memory;
    size_t bytes;
};

nib_status nib_grow(nib_context *context, struct buffer *buffer, size_t bytes);
void nib_drop(nib_context *context, struct buffer *buffer);

#endif
