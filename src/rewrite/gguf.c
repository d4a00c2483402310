// A GGUF output: its tensors' blocks, its metadata, and its parts.
#include "rewrite/gguf.h"

#include "container/gguf.h"
#include "runtime/numbers.h"

#include <nibblas/ggml.h>

#include <linkhash.h>

// ---- Tensors ---------------------------------------------------------------------------------

void nib_plan_gguf_target(struct target *target) {
    nib_stored *stored = &target->stored;
    const nib_tensor *source = target->source.layer->tensors[NIB_CODES];
    nib_ggml_type type = nib_ggml_describe(nib_ggml_type_of(stored->format));
    nib_array *blocks = &stored->tensors[NIB_CODES];
    *blocks = (nib_array){source->name + strlen(target->source.name), type.name, source->rank,
                          .bytes = source->elements / type.block_columns * type.block_bytes};
    memcpy(blocks->shape, source->shape, source->rank * sizeof *source->shape);
}

nib_status nib_write_gguf_rows(struct worker *worker, const struct target *target,
                               const struct piece *piece, const nib_quantized *rows) {
    const nib_stored *whole = &target->stored;
    int64_t row_bytes = whole->tensors[NIB_CODES].bytes / larger(whole->experts, 1) / whole->rows;
    struct file_range place = {(piece->expert * whole->rows + piece->range.begin) * row_bytes,
                               .bytes = rows->rows * row_bytes};
    nib_ggml_tensor tensor = {nib_ggml_type_of(whole->format), rows->rows,
                              .columns = rows->columns};
    NEED(tensor.blocks.data = nib_worker_take(worker, place.bytes));
    TRY(nib_to_ggml(worker->context, rows, &tensor));
    return nib_write_entry(worker, target->job, target->entries[NIB_CODES], place,
                           tensor.blocks.data);
}

// ---- Metadata --------------------------------------------------------------------------------

// A key that is there keeps its place.
static nib_status set_key(struct pool *pool, struct list *metadata, nib_metadata entry) {
    nib_metadata *known = (nib_metadata *)nib_find_metadata(metadata, entry.key);
    if (known) *known = entry;
    NEED(known || nib_pool_append(pool, metadata, &entry, sizeof entry));
    return NIB_OK;
}

static nib_status set_integer_key(struct pool *pool, struct list *metadata, const char *key,
                                  const char *dtype, int64_t value) {
    int64_t *kept = nib_pool_take(pool, 1, sizeof *kept);
    NEED(kept);
    *kept = value;
    return set_key(pool, metadata,
                   (nib_metadata){key, dtype, false, 1, ends_with(dtype, "16") ? 2 : 4, kept});
}

// Files get published, so this leaves out the folder.
static nib_status name_imatrix(struct job *job, struct list *metadata) {
    const char *name = last_part(job->options.imatrix, '/');
    uint64_t length = strlen(name);
    char *kept = nib_pool_take(&job->pool, sizeof length + length + 1, 1);
    NEED(kept);
    memcpy(kept, &length, sizeof length);
    memcpy(kept + sizeof length, name, length + 1);
    return set_key(&job->pool, metadata,
                   (nib_metadata){"quantize.imatrix.file", "STRING", false, 1,
                                  (int64_t)(sizeof length + length), kept});
}

// The input's, less what told of its own parts.
static nib_status describe_model(struct job *job, struct list *metadata) {
    enum { QUANTIZATION_VERSION = 2 };
    const nib_metadata *entry;
    for (size_t i = 0; (entry = nib_checkpoint_metadata_at(job->checkpoint, i)); i++)
        if (!is_among(entry->key, "split.no split.count split.tensors.count"))
            NEED(nib_pool_append(&job->pool, metadata, entry, sizeof *entry));
    if (job->imatrix) TRY(name_imatrix(job, metadata));
    TRY(set_integer_key(&job->pool, metadata, "general.quantization_version", "U32",
                        QUANTIZATION_VERSION));
    return set_integer_key(&job->pool, metadata, "general.file_type", "U32", job->file_type);
}

// llama.cpp reads each part with the alignment that it states itself.
static nib_status describe_part(struct job *job, int index, int count, struct list *metadata) {
    struct pool *pool = &job->pool;
    const nib_metadata *alignment =
        nib_find_metadata(&job->checkpoint->gguf->metadata, GGUF_ALIGNMENT_KEY);
    if (index == 0) TRY(describe_model(job, metadata));
    if (index > 0 && alignment) NEED(nib_pool_append(pool, metadata, alignment, sizeof *alignment));
    if (count == 1) return NIB_OK;
    TRY(set_integer_key(pool, metadata, "split.no", "U16", index));
    TRY(set_integer_key(pool, metadata, "split.count", "U16", count));
    return set_integer_key(pool, metadata, "split.tensors.count", "I32",
                           (int64_t)job->entries.count);
}

// ---- Files -----------------------------------------------------------------------------------

static const char *name_of_part(struct job *job, int index, int count) {
    const char *whole = job->folder.path ? last_part(job->folder.path, '/') : "";
    int stem = (int)(strlen(whole) - (ends_with(whole, ".gguf") ? strlen(".gguf") : 0));
    return count == 1
               ? whole
               : nib_pool_print(&job->pool, "%.*s" GGUF_PART_NAME, stem, whole, index + 1, count);
}

static nib_status spare_input(const struct job *job, const char *path) {
    struct lh_entry *entry = NULL;
    if (!nib_exists(path)) return NIB_OK;
    if (job->imatrix && nib_is_within(path, job->options.imatrix))
        return FAIL_IN(job->context, path, NIB_INVALID_ARGUMENT, "the output would be the imatrix");
    lh_foreach(job->checkpoint->mappings, entry) {
        if (nib_is_within(path, lh_entry_k(entry)))
            return FAIL_IN(job->context, path, NIB_INVALID_ARGUMENT,
                           "the output would be the input");
    }
    return NIB_OK;
}

// It holds the entries from `first` up to `end`.
static nib_status begin_part(struct job *job, int index, int count, size_t first, size_t end) {
    struct entry **entries = (struct entry **)job->entries.items;
    struct gguf contents = {.alignment = job->checkpoint->gguf->alignment};
    const char *file = name_of_part(job, index, count);
    NEED(file);
    TRY(describe_part(job, index, count, &contents.metadata));
    for (size_t i = first; i < end; i++)
        NEED(APPEND(&job->pool, &contents.tensors, const nib_tensor *, &entries[i]->tensor));
    char *header = NULL;
    size_t bytes = 0;
    TRY(nib_make_gguf_header(&job->pool, &contents, &header, &bytes));

    int64_t size = (int64_t)bytes;
    for (size_t i = first; i < end; i++) {
        entries[i]->tensor.file = file;
        entries[i]->offset = size;
        size += round_up(entries[i]->tensor.bytes, contents.alignment);
    }
    job->report->shown.file_bytes += size;
    TRY(nib_folder_create(&job->folder, file, size));
    return nib_folder_write(job->context, &job->folder, file,
                            (struct file_range){.bytes = (int64_t)bytes}, header);
}

// The parts of an earlier output of this name, which had another number of them.
static nib_status list_old_parts(struct job *job, int count) {
    struct folder *folder = &job->folder;
    const char *whole = last_part(folder->path, '/'), *first = name_of_part(job, 0, count);
    NEED(first);
    size_t stem = strlen(whole) - strlen(".gguf");
    struct list names = {0};
    nib_status listed =
        nib_list_folder(job->context, &job->pool, nib_path_beside(folder, ".").text, "", &names);
    NEED(listed != NIB_OUT_OF_MEMORY); // a folder may be writable, but not readable
    for (size_t i = 0; i < names.count; i++) {
        const char *name = name_at(&names, i);
        if (strncmp(name, whole, stem) != 0 ||
            !is_among(name + stem, "-0[0-9][0-9][0-9][0-9]-of-0[0-9][0-9][0-9][0-9].gguf") ||
            (count > 1 && same(last_part(name, '-'), last_part(first, '-'))) ||
            spare_input(job, nib_path_beside(folder, name).text) != NIB_OK)
            continue;
        TRY(nib_files_review(folder, name));
        NEED(APPEND(&job->pool, &folder->old, const char *, name));
    }
    return NIB_OK;
}

static nib_status choose_files(struct job *job, const char *output, int count) {
    TRY(nib_files_choose(&job->folder, output));
    if (count > 1 && nib_exists(job->folder.path))
        return REFUSE(job, output,
                      "this file would stay beside the output's %d parts, and be taken for the "
                      "output: remove it, or choose another name",
                      count);
    for (int index = 0; index < count; index++) {
        const char *name = name_of_part(job, index, count);
        NEED(name);
        TRY(spare_input(job, nib_path_beside(&job->folder, name).text));
        TRY(nib_files_review(&job->folder, name));
    }
    TRY(list_old_parts(job, count));
    return nib_folder_begin(&job->folder);
}

nib_status nib_begin_gguf(struct job *job, const char *output) {
    size_t entries = job->entries.count;
    int count = 0;
    for (size_t first = 0; first < entries && count <= UINT16_MAX;
         first = nib_end_of_shard(job, first))
        count++;
    if (count > UINT16_MAX)
        return REFUSE(job, output ? output : job->input, "GGUF allows %d parts: use larger shards",
                      UINT16_MAX);
    if (output) TRY(choose_files(job, output, count));
    size_t first = 0;
    for (int index = 0; index < count; index++) {
        size_t end = nib_end_of_shard(job, first);
        TRY(begin_part(job, index, count, first, end));
        first = end;
    }
    if (count == 1 || !output) return NIB_OK;
    const char *note =
        nib_pool_print(&job->pool, "the output has %d parts: give this one to llama.cpp", count);
    NEED(note);
    return nib_report_note(job->report, name_at(&job->folder.files, 0), note);
}
