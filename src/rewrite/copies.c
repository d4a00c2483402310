// The tensors that go to the output as they are.
#include "rewrite/job.h"

enum { COPY_BYTES = 4 << 20 };

struct copy {
    const struct job *job;
    struct entry *entry;
    bool is_mapped;
};

static nib_status copy_bytes(struct worker *worker, struct piece *piece) {
    const struct copy *copy = piece->subject;
    const char *data = (const char *)copy->entry->tensor.data + piece->range.begin;
    struct place place = {piece->range.begin, .bytes = piece->range.end - piece->range.begin};
    TRY(nib_write_entry(worker, copy->job, copy->entry, place, data));
    if (copy->is_mapped) nib_release_pages(data, (size_t)place.bytes);
    return NIB_OK;
}

nib_status nib_add_copy(struct job *job, const nib_tensor *tensor) {
    struct copy *copy = nib_pool_take(&job->pool, 1, sizeof *copy);
    NEED(copy);
    *copy = (struct copy){job, .is_mapped = tensor->file != NULL};
    TRY(nib_add_entry(job, *tensor, &copy->entry));
    struct piece piece = {copy_bytes, copy, .bytes = tensor->bytes};
    return nib_add_pieces(&job->pool, &job->pieces, piece, tensor->bytes, COPY_BYTES);
}
