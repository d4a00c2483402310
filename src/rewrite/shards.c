// Writes the headers of safetensors files, and their index.
#include "rewrite/job.h"

#include "conventions/names.h"
#include "rewrite/text.h"

#include <inttypes.h>
#include <stdlib.h>

static int by_name(const void *left, const void *right) {
    return strcmp((*(struct entry *const *)left)->tensor.name,
                  (*(struct entry *const *)right)->tensor.name);
}

// The widest elements go first, which aligns every tensor without padding.
static int widest_first(const void *left, const void *right) {
    int difference =
        (*(struct entry *const *)right)->tensor.bits - (*(struct entry *const *)left)->tensor.bits;
    return difference ? difference : by_name(left, right);
}

static void describe(struct text *header, const struct entry *entry) {
    const nib_tensor *tensor = &entry->tensor;
    nib_text_string(header, tensor->name);
    nib_text_add(header, ":{\"dtype\":\"%s\",\"shape\":[", tensor->dtype);
    for (size_t axis = 0; axis < tensor->rank; axis++)
        nib_text_add(header, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
    nib_text_add(header, "],\"data_offsets\":[%" PRId64 ",%" PRId64 "]}", entry->offset,
                 entry->offset + tensor->bytes);
}

static nib_status write_header(struct job *job, const char *file, struct entry **entries,
                               size_t count) {
    enum { LENGTH_BYTES = 8 };
    qsort((void *)entries, count, sizeof(struct entry *), widest_first);
    struct text header = {.pool = &job->pool};
    nib_text_add(&header, "%*s{\"__metadata__\":{\"format\":\"pt\"}", LENGTH_BYTES, "");
    int64_t data_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        entries[i]->tensor.file = file;
        entries[i]->offset = data_bytes;
        data_bytes += entries[i]->tensor.bytes;
        describe(&header, entries[i]);
    }
    nib_text_add(&header, "}%*s", (int)(7 - header.length % 8), "");
    NEED(!header.failed);
    uint64_t length = header.length - LENGTH_BYTES;
    if (length > NIB_MAX_HEADER_BYTES)
        return REFUSE(job, file, "%zu tensors are too many for one file: use smaller shards",
                      count);
    memcpy(header.data, &length, LENGTH_BYTES);

    struct place place = {.bytes = (int64_t)header.length};
    for (size_t i = 0; i < count; i++) entries[i]->offset += place.bytes;
    TRY(nib_folder_create(&job->folder, file, place.bytes + data_bytes));
    return nib_folder_write(job->context, &job->folder, file, place, header.data);
}

static size_t end_of_shard(const struct job *job, size_t first) {
    struct entry *const *entries = (struct entry **)job->entries.items;
    int64_t bytes = entries[first]->tensor.bytes;
    size_t end = first + 1;
    while (end < job->entries.count &&
           (bytes += entries[end]->tensor.bytes) <= job->options.shard_bytes)
        end++;
    return end;
}

static nib_status write_index(struct job *job) {
    struct entry *const *entries = (struct entry **)job->entries.items;
    struct text index = {.pool = &job->pool};
    nib_text_add(&index, "{\"metadata\":{\"total_size\":%" PRId64 "},\"weight_map\":{",
                 job->report->shown.bytes);
    for (size_t i = 0; i < job->entries.count; i++) {
        nib_text_string(&index, entries[i]->tensor.name);
        nib_text_add(&index, ":\"%s\"\n", entries[i]->tensor.file);
    }
    nib_text_add(&index, "}}\n");
    NEED(!index.failed);
    return nib_folder_add(&job->folder, "model.safetensors.index.json", index.data, index.length);
}

nib_status nib_write_headers(struct job *job) {
    struct entry **entries = (struct entry **)job->entries.items;
    size_t count = job->entries.count, shards = 0;
    qsort((void *)entries, count, sizeof(struct entry *), by_name);
    for (size_t i = 1; i < count; i++)
        if (same(entries[i - 1]->tensor.name, entries[i]->tensor.name))
            return REFUSE(job, entries[i]->tensor.name,
                          "the input already has a tensor of this name, which the output needs");

    for (size_t first = 0; first < count; first = end_of_shard(job, first)) shards++;
    if (shards == 1) {
        TRY(write_header(job, "model.safetensors", entries, count));
        // Without an index, vLLM loads every safetensors file in the folder.
        return job->folder.has_further_weights ? write_index(job) : NIB_OK;
    }
    for (size_t first = 0, shard = 1; first < count; shard++) {
        size_t end = end_of_shard(job, first);
        const char *file =
            nib_pool_print(&job->pool, "model-%05zu-of-%05zu.safetensors", shard, shards);
        NEED(file);
        TRY(write_header(job, file, entries + first, end - first));
        first = end;
    }
    return write_index(job);
}
