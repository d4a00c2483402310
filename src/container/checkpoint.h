// What a checkpoint owns: mapped files, tensors, layers, and the memory that describes them.
#ifndef NIB_CONTAINER_CHECKPOINT_H
#define NIB_CONTAINER_CHECKPOINT_H

#include "container/mapping.h"
#include "runtime/pool.h"

#include <nibblas/checkpoint.h>

// Tensors or layers, by index and by name.
struct catalog {
    void **items;
    size_t count, capacity;
    struct lh_table *by_name;
};

struct nib_checkpoint {
    struct pool pool;          // which holds the checkpoint itself too
    struct lh_table *mappings; // by path
    struct catalog tensors, layers;
    nib_config config;
    struct gguf *gguf; // NULL for safetensors
};

// When this fails, `*checkpoint` is NULL or must still be closed.
nib_status nib_create_checkpoint(nib_context *context, nib_checkpoint **checkpoint);

nib_status nib_add_mapping(nib_context *context, nib_checkpoint *checkpoint, const char *path,
                           const struct mapping **mapping);

// NULL unless nib_add_mapping has mapped this path.
const struct mapping *nib_find_mapping(const nib_checkpoint *checkpoint, const char *path);

// The catalog borrows the name, which must be new.
nib_status nib_add_to_catalog(struct pool *pool, struct catalog *catalog, const char *name,
                              void *item);

// Adds a copy of `tensor` and of its name, or refuses a name that is taken.
nib_status nib_catalog_tensor(nib_context *context, nib_checkpoint *checkpoint,
                              const nib_tensor *tensor);

// Sorts the items from `first` on. The comparison is qsort's, of pointers to items.
void nib_sort_catalog(struct catalog *catalog, size_t first,
                      int (*compare)(const void *, const void *));

#endif
