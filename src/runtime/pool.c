#include "runtime/pool.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct pool_block {
    struct pool_block *previous;
    max_align_t contents[];
};

void *nib_pool_take(struct pool *pool, size_t count, size_t size) {
    if (count > PTRDIFF_MAX / size) return NULL;
    const nib_allocator *own = &pool->allocator;
    size_t bytes = sizeof(struct pool_block) + count * size;
    struct pool_block *block =
        own->allocate ? own->allocate(own->state, bytes, _Alignof(max_align_t)) : calloc(1, bytes);
    if (!block) return NULL;
    if (own->allocate) memset(block, 0, bytes);
    block->previous = pool->last;
    pool->last = block;
    return block->contents;
}

char *nib_pool_print(struct pool *pool, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    char *text = length < 0 ? NULL : nib_pool_take(pool, (size_t)length + 1, 1);
    va_start(arguments, format);
    if (text) (void)vsnprintf(text, (size_t)length + 1, format, arguments);
    va_end(arguments);
    return text;
}

char *nib_pool_copy(struct pool *pool, const char *text) {
    char *copy = nib_pool_take(pool, strlen(text) + 1, 1);
    return copy ? memcpy(copy, text, strlen(text) + 1) : NULL;
}

void nib_pool_release(struct pool *pool) {
    while (pool->last) {
        struct pool_block *block = pool->last;
        pool->last = block->previous;
        pool->allocator.release ? pool->allocator.release(pool->allocator.state, block)
                                : free(block);
    }
}

void *nib_pool_append(struct pool *pool, struct list *list, const void *item, size_t size) {
    if (list->count == list->capacity) {
        size_t capacity = 2 * list->capacity + 16;
        void *items = nib_pool_take(pool, capacity, size);
        if (!items) return NULL;
        if (list->count) memcpy(items, list->items, list->count * size);
        *list = (struct list){items, list->count, capacity};
    }
    return memcpy((char *)list->items + list->count++ * size, item, size);
}
