// Deals the output's tensors into files, and writes their headers and index.
#include "rewrite/job.h"

#include "container/safetensors.h"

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

// NULL when out of memory.
static const nib_tensor **tensors_of(struct job *job, struct entry *const *entries, size_t count) {
    const nib_tensor **tensors =
        (const nib_tensor **)nib_pool_take(&job->pool, count, sizeof(nib_tensor *));
    for (size_t i = 0; tensors && i < count; i++) tensors[i] = &entries[i]->tensor;
    return tensors;
}

static nib_status write_header(struct job *job, const char *file, struct entry **entries,
                               size_t count) {
    qsort((void *)entries, count, sizeof(struct entry *), widest_first);
    for (size_t i = 0; i < count; i++) entries[i]->tensor.file = file;
    const nib_tensor **tensors = tensors_of(job, entries, count);
    NEED(tensors);
    char *header = NULL;
    size_t bytes = 0;
    TRY(nib_make_safetensors_header(job->context, &job->pool, tensors, count, &header, &bytes));

    struct file_range place = {.bytes = (int64_t)bytes};
    int64_t end = place.bytes;
    for (size_t i = 0; i < count; end += entries[i++]->tensor.bytes) entries[i]->offset = end;
    job->report->shown.file_bytes += end;
    TRY(nib_folder_create(&job->folder, file, end));
    return nib_folder_write(job->context, &job->folder, file, place, header);
}

size_t nib_end_of_shard(const struct job *job, size_t first) {
    struct entry *const *entries = (struct entry **)job->entries.items;
    int64_t bytes = entries[first]->tensor.bytes;
    size_t end = first + 1;
    while (end < job->entries.count &&
           (bytes += entries[end]->tensor.bytes) <= job->options.shard_bytes)
        end++;
    return end;
}

static nib_status write_index(struct job *job) {
    size_t count = job->entries.count;
    const nib_tensor **tensors = tensors_of(job, (struct entry **)job->entries.items, count);
    const char *text = tensors ? nib_make_safetensors_index(&job->pool, tensors, count) : NULL;
    NEED(text);
    return nib_folder_add(&job->folder, "model.safetensors.index.json", text, strlen(text));
}

nib_status nib_write_headers(struct job *job) {
    struct entry **entries = (struct entry **)job->entries.items;
    size_t count = job->entries.count, shards = 0;
    qsort((void *)entries, count, sizeof(struct entry *), by_name);
    for (size_t i = 1; i < count; i++)
        if (same(entries[i - 1]->tensor.name, entries[i]->tensor.name))
            return REFUSE(job, entries[i]->tensor.name,
                          "the input already has a tensor of this name, which the output needs");

    for (size_t first = 0; first < count; first = nib_end_of_shard(job, first)) shards++;
    if (shards == 1) {
        TRY(write_header(job, "model.safetensors", entries, count));
        // Without an index, vLLM loads every safetensors file in the folder.
        return job->folder.has_further_weights ? write_index(job) : NIB_OK;
    }
    for (size_t first = 0, shard = 1; first < count; shard++) {
        size_t end = nib_end_of_shard(job, first);
        const char *file =
            nib_pool_print(&job->pool, "model-%05zu-of-%05zu.safetensors", shard, shards);
        NEED(file);
        TRY(write_header(job, file, entries + first, end - first));
        first = end;
    }
    return write_index(job);
}
