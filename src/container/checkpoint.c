#include "container/checkpoint.h"

#include <linkhash.h>
#include <stdlib.h>

enum { FIRST_CAPACITY = 64 };

static void unmap_entry(struct lh_entry *entry) { nib_unmap(lh_entry_v(entry)); }

static void *look_up(struct lh_table *table, const char *key) {
    void *value = NULL;
    lh_table_lookup_ex(table, key, &value);
    return value;
}

nib_status nib_create_checkpoint(nib_context *context, nib_checkpoint **checkpoint) {
    struct pool pool = {.allocator = context->host_allocator};
    nib_checkpoint *made = *checkpoint = nib_pool_take(&pool, 1, sizeof *made);
    NEED(made);
    made->pool = pool;
    NEED(made->mappings = lh_kchar_table_new(FIRST_CAPACITY, unmap_entry));
    NEED(made->tensors.by_name = lh_kchar_table_new(FIRST_CAPACITY, NULL));
    NEED(made->layers.by_name = lh_kchar_table_new(FIRST_CAPACITY, NULL));
    return NIB_OK;
}

void nib_checkpoint_close(nib_checkpoint *checkpoint) {
    if (!checkpoint) return;
    if (checkpoint->mappings) lh_table_free(checkpoint->mappings);
    if (checkpoint->tensors.by_name) lh_table_free(checkpoint->tensors.by_name);
    if (checkpoint->layers.by_name) lh_table_free(checkpoint->layers.by_name);
    struct pool pool = checkpoint->pool;
    nib_pool_release(&pool);
}

nib_status nib_add_mapping(nib_context *context, nib_checkpoint *checkpoint, const char *path,
                           const struct mapping **mapping) {
    struct mapping *made = nib_pool_take(&checkpoint->pool, 1, sizeof *made);
    NEED(made);
    NEED(made->path = nib_pool_copy(&checkpoint->pool, path));
    NEED(lh_table_insert(checkpoint->mappings, made->path, made) == 0);
    *mapping = made;
    return nib_map(context, made);
}

const struct mapping *nib_find_mapping(const nib_checkpoint *checkpoint, const char *path) {
    return look_up(checkpoint->mappings, path);
}

nib_status nib_add_to_catalog(struct pool *pool, struct catalog *catalog, const char *name,
                              void *item) {
    struct list list = {(void *)catalog->items, catalog->count, catalog->capacity};
    NEED(APPEND(pool, &list, void *, item));
    *catalog = (struct catalog){(void **)list.items, list.count, list.capacity, catalog->by_name};
    NEED(lh_table_insert(catalog->by_name, name, item) == 0);
    return NIB_OK;
}

nib_status nib_catalog_tensor(nib_context *context, nib_checkpoint *checkpoint,
                              const nib_tensor *tensor) {
    const nib_tensor *earlier = nib_checkpoint_tensor(checkpoint, tensor->name);
    if (earlier)
        return FAIL_IN(context, tensor->file, NIB_BAD_FILE, "tensor " QUOTED " is also in %s",
                       tensor->name, earlier->file);

    nib_tensor *copy = nib_pool_take(&checkpoint->pool, 1, sizeof *copy);
    NEED(copy);
    *copy = *tensor;
    NEED(copy->name = nib_pool_copy(&checkpoint->pool, tensor->name));
    return nib_add_to_catalog(&checkpoint->pool, &checkpoint->tensors, copy->name, copy);
}

void nib_sort_catalog(struct catalog *catalog, size_t first,
                      int (*compare)(const void *, const void *)) {
    if (first < catalog->count)
        qsort((void *)(catalog->items + first), catalog->count - first, sizeof(void *), compare);
}

const nib_config *nib_checkpoint_config(const nib_checkpoint *checkpoint) {
    return checkpoint ? &checkpoint->config : NULL;
}

size_t nib_checkpoint_tensor_count(const nib_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->tensors.count : 0;
}

const nib_tensor *nib_checkpoint_tensor_at(const nib_checkpoint *checkpoint, size_t index) {
    return index < nib_checkpoint_tensor_count(checkpoint) ? checkpoint->tensors.items[index]
                                                           : NULL;
}

const nib_tensor *nib_checkpoint_tensor(const nib_checkpoint *checkpoint, const char *name) {
    return checkpoint && name ? look_up(checkpoint->tensors.by_name, name) : NULL;
}

size_t nib_checkpoint_layer_count(const nib_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->layers.count : 0;
}

const nib_layer *nib_checkpoint_layer_at(const nib_checkpoint *checkpoint, size_t index) {
    return index < nib_checkpoint_layer_count(checkpoint) ? checkpoint->layers.items[index] : NULL;
}

const nib_layer *nib_checkpoint_layer(const nib_checkpoint *checkpoint, const char *name) {
    return checkpoint && name ? look_up(checkpoint->layers.by_name, name) : NULL;
}
