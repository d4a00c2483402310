// Writes the header that gguf.c reads.
#include "container/gguf.h"
#include "conventions/names.h"
#include "runtime/numbers.h"

#include <nibblas/ggml.h>

enum { VERSION = 3 };

// Without memory, it only counts.
struct writer {
    char *memory;
    size_t bytes;
};

static void write_bytes(struct writer *writer, const void *data, size_t bytes) {
    if (writer->memory) memcpy(writer->memory + writer->bytes, data, bytes);
    writer->bytes += bytes;
}

static void write_32(struct writer *writer, uint32_t value) {
    write_bytes(writer, &value, sizeof value);
}

static void write_64(struct writer *writer, uint64_t value) {
    write_bytes(writer, &value, sizeof value);
}

static void write_name(struct writer *writer, const char *name) {
    write_64(writer, strlen(name));
    write_bytes(writer, name, strlen(name));
}

static void write_entry(struct writer *writer, const nib_metadata *entry) {
    uint32_t type = 0;
    while (!same(GGUF_VALUES[type].dtype, entry->dtype)) type++;
    write_name(writer, entry->key);
    if (entry->is_array) write_32(writer, GGUF_ARRAY);
    write_32(writer, type);
    if (entry->is_array) write_64(writer, (uint64_t)entry->count);
    write_bytes(writer, entry->data, (size_t)entry->bytes);
}

static uint32_t type_of(const nib_tensor *tensor) {
    for (int type = 0;; type++) {
        const char *name = nib_ggml_describe(type).name;
        if (name && same(name, tensor->dtype)) return (uint32_t)type;
    }
}

static void write_header(struct writer *writer, const struct gguf *contents) {
    write_bytes(writer, GGUF_MAGIC, strlen(GGUF_MAGIC));
    write_32(writer, VERSION);
    write_64(writer, contents->tensors.count);
    write_64(writer, contents->metadata.count);
    for (size_t i = 0; i < contents->metadata.count; i++)
        write_entry(writer, (const nib_metadata *)contents->metadata.items + i);
    int64_t offset = 0;
    for (size_t i = 0; i < contents->tensors.count; i++) {
        const nib_tensor *tensor = gguf_tensor_at(contents, i);
        write_name(writer, tensor->name);
        write_32(writer, (uint32_t)tensor->rank);
        for (size_t axis = tensor->rank; axis-- > 0;)
            write_64(writer, (uint64_t)tensor->shape[axis]);
        write_32(writer, type_of(tensor));
        write_64(writer, (uint64_t)offset);
        offset += round_up(tensor->bytes, contents->alignment);
    }
}

nib_status nib_make_gguf_header(struct pool *pool, const struct gguf *contents, char **header,
                                size_t *bytes) {
    struct writer counting = {0};
    write_header(&counting, contents);
    *bytes = (size_t)round_up((int64_t)counting.bytes, contents->alignment);
    NEED(*header = nib_pool_take(pool, *bytes, 1));
    write_header(&(struct writer){.memory = *header}, contents);
    return NIB_OK;
}
