// Memory that is released all at once. Each call gives NULL when there is no more.
#ifndef NIB_RUNTIME_POOL_H
#define NIB_RUNTIME_POOL_H

#include <nibblas/nibblas.h>

struct pool {
    struct pool_block *last;
    nib_allocator allocator; // all zeros for the C library's
};

// Zeroed.
void *nib_pool_take(struct pool *pool, size_t count, size_t size);
__attribute__((format(printf, 2, 3))) char *nib_pool_print(struct pool *pool, const char *format,
                                                           ...);
char *nib_pool_copy(struct pool *pool, const char *text);
void nib_pool_release(struct pool *pool);

// An array that moves as it grows.
struct list {
    void *items;
    size_t count, capacity;
};

void *nib_pool_append(struct pool *pool, struct list *list, const void *item, size_t size);

#define APPEND(pool, list, type, ...)                                                              \
    nib_pool_append(pool, list, &(type){__VA_ARGS__}, sizeof(type))

// Returns to the caller if memory ran out. The public calls add the message.
#define NEED(memory)                                                                               \
    do {                                                                                           \
        bool exists = (memory);                                                                    \
        if (!exists) return NIB_OUT_OF_MEMORY;                                                     \
    } while (0)

#endif
