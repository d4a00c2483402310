// What a checkpoint owns: mapped files, tensors, layers, and the memory that describes them.
#ifndef NIB_CONTAINER_STORE_H
#define NIB_CONTAINER_STORE_H

#include "container/source.h"

#include <nibblas/checkpoint.h>

// Tensors or layers. Each begins with its name.
struct catalog {
    void **items;
    size_t count, capacity;
    struct lh_table *by_name;
};

struct nib_checkpoint {
    nib_allocator allocator;
    struct allocation *allocations;
    struct lh_table *sources; // by path
    struct catalog tensors, layers;
    nib_config config;
};

// When this fails, `*checkpoint` is NULL or must still be closed.
nib_status nib_store_create(nib_context *context, nib_checkpoint **checkpoint);

// Takes memory that lasts until the checkpoint is closed. On failure: NULL, and a message.
void *nib_store_allocate(nib_context *context, nib_checkpoint *checkpoint, size_t bytes);

// Takes `bytes` followed by a copy of `text`, in the same way.
void *nib_store_named(nib_context *context, nib_checkpoint *checkpoint, size_t bytes,
                      const char *text);

// A table borrows its keys. Free it with lh_table_free.
nib_status nib_store_table(nib_context *context, struct lh_table **table);
nib_status nib_store_index(nib_context *context, struct lh_table *table, const char *key,
                           void *value);
void *nib_look_up(struct lh_table *table, const char *key);

nib_status nib_store_append(nib_context *context, nib_checkpoint *checkpoint, struct catalog *list,
                            const char *name, void *item);

// NULL unless nib_store_map has mapped this path.
const struct source *nib_store_source(const nib_checkpoint *checkpoint, const char *path);

nib_status nib_store_map(nib_context *context, nib_checkpoint *checkpoint, const char *path,
                         const struct source **source);

// Appends a copy of `tensor` and of its name, which must be new.
nib_status nib_store_add(nib_context *context, nib_checkpoint *checkpoint,
                         const nib_tensor *tensor);

// Sorts the items from `first` on. The comparison is qsort's, of pointers to items.
void nib_store_sort(struct catalog *list, size_t first, int (*compare)(const void *, const void *));

#endif
