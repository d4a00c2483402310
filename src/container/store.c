#include "container/store.h"

#include <linkhash.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 64 };

struct allocation {
    struct allocation *next;
    max_align_t contents[];
};

static nib_status out_of_memory(nib_context *context) {
    return FAIL(context, NIB_OUT_OF_MEMORY, "out of memory while opening a checkpoint");
}

static void unmap_entry(struct lh_entry *entry) { nib_source_unmap(lh_entry_v(entry)); }

void *nib_look_up(struct lh_table *table, const char *key) {
    void *value = NULL;
    lh_table_lookup_ex(table, key, &value);
    return value;
}

nib_status nib_store_table(nib_context *context, struct lh_table **table) {
    *table = lh_kchar_table_new(FIRST_CAPACITY, NULL);
    return *table ? NIB_OK : out_of_memory(context);
}

nib_status nib_store_index(nib_context *context, struct lh_table *table, const char *key,
                           void *value) {
    return lh_table_insert(table, key, value) == 0 ? NIB_OK : out_of_memory(context);
}

nib_status nib_store_create(nib_context *context, nib_checkpoint **checkpoint) {
    nib_allocator allocator = context->host_allocator;
    nib_checkpoint *made = allocator.allocate(allocator.state, sizeof *made, _Alignof(max_align_t));
    *checkpoint = made;
    if (!made) return out_of_memory(context);
    *made = (nib_checkpoint){
        .allocator = allocator,
        .sources = lh_kchar_table_new(FIRST_CAPACITY, unmap_entry),
    };
    TRY(nib_store_table(context, &made->tensors.by_name));
    TRY(nib_store_table(context, &made->layers.by_name));
    return made->sources ? NIB_OK : out_of_memory(context);
}

void nib_checkpoint_close(nib_checkpoint *checkpoint) {
    if (!checkpoint) return;
    if (checkpoint->sources) lh_table_free(checkpoint->sources);
    if (checkpoint->tensors.by_name) lh_table_free(checkpoint->tensors.by_name);
    if (checkpoint->layers.by_name) lh_table_free(checkpoint->layers.by_name);
    nib_allocator allocator = checkpoint->allocator;
    while (checkpoint->allocations) {
        struct allocation *last = checkpoint->allocations;
        checkpoint->allocations = last->next;
        allocator.release(allocator.state, last);
    }
    allocator.release(allocator.state, checkpoint);
}

void *nib_store_allocate(nib_context *context, nib_checkpoint *checkpoint, size_t bytes) {
    struct allocation *made = checkpoint->allocator.allocate(
        checkpoint->allocator.state, sizeof *made + bytes, _Alignof(max_align_t));
    if (!made) {
        out_of_memory(context);
        return NULL;
    }
    made->next = checkpoint->allocations;
    checkpoint->allocations = made;
    return made->contents;
}

void *nib_store_named(nib_context *context, nib_checkpoint *checkpoint, size_t bytes,
                      const char *text) {
    size_t text_bytes = strlen(text) + 1;
    char *memory = nib_store_allocate(context, checkpoint, bytes + text_bytes);
    if (memory) memcpy(memory + bytes, text, text_bytes);
    return memory;
}

const struct source *nib_store_source(const nib_checkpoint *checkpoint, const char *path) {
    return nib_look_up(checkpoint->sources, path);
}

nib_status nib_store_map(nib_context *context, nib_checkpoint *checkpoint, const char *path,
                         const struct source **source) {
    struct source *made = nib_store_named(context, checkpoint, sizeof *made, path);
    if (!made) return NIB_OUT_OF_MEMORY;
    *made = (struct source){.path = (const char *)(made + 1)};
    TRY(nib_store_index(context, checkpoint->sources, made->path, made));
    *source = made;
    return nib_source_map(context, made);
}

nib_status nib_store_append(nib_context *context, nib_checkpoint *checkpoint, struct catalog *list,
                            const char *name, void *item) {
    if (list->count == list->capacity) {
        size_t capacity = list->capacity ? 2 * list->capacity : FIRST_CAPACITY;
        void **items = (void **)nib_store_allocate(context, checkpoint, capacity * sizeof(void *));
        if (!items) return NIB_OUT_OF_MEMORY;
        for (size_t i = 0; i < list->count; i++) items[i] = list->items[i];
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->count++] = item;
    return nib_store_index(context, list->by_name, name, item);
}

nib_status nib_store_add(nib_context *context, nib_checkpoint *checkpoint,
                         const nib_tensor *tensor) {
    const nib_tensor *earlier = nib_checkpoint_tensor(checkpoint, tensor->name);
    if (earlier)
        return FAIL_IN(context, tensor->file, NIB_BAD_FILE, "tensor " QUOTED " is also in %s",
                       tensor->name, earlier->file);

    nib_tensor *copy = nib_store_named(context, checkpoint, sizeof *copy, tensor->name);
    if (!copy) return NIB_OUT_OF_MEMORY;
    *copy = *tensor;
    copy->name = (const char *)(copy + 1);
    return nib_store_append(context, checkpoint, &checkpoint->tensors, copy->name, copy);
}

void nib_store_sort(struct catalog *list, size_t first,
                    int (*compare)(const void *, const void *)) {
    if (first < list->count)
        qsort((void *)(list->items + first), list->count - first, sizeof(void *), compare);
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
    return checkpoint && name ? nib_look_up(checkpoint->tensors.by_name, name) : NULL;
}
