// The output's tensors: adding them to the plan, and writing parts of them.
#include "rewrite/job.h"

#include "conventions/names.h"
#include "rewrite/damage.h"
#include "rewrite/gguf.h"
#include "rewrite/loaders.h"
#include "runtime/numbers.h"

nib_status nib_add_entry(struct job *job, nib_tensor tensor, struct entry **entry) {
    NEED(tensor.name);
    NEED(*entry = nib_pool_take(&job->pool, 1, sizeof **entry));
    (*entry)->tensor = tensor;
    job->report->shown.bytes += tensor.bytes;
    NEED(APPEND(&job->pool, &job->entries, struct entry *, *entry));
    return NIB_OK;
}

nib_status nib_write_entry(struct worker *worker, const struct job *job, const struct entry *entry,
                           struct file_range place, const void *data) {
    TRY(nib_refuse_damage(worker->context, &entry->tensor, data, place.bytes));
    place.offset += entry->offset;
    return nib_folder_write(worker->context, &job->folder, entry->tensor.file, place, data);
}

// ---- Tensors that go to the output as they are -----------------------------------------------

enum { COPY_BYTES = 4 << 20 };

struct copy {
    const struct job *job;
    struct entry *entry;
    bool is_mapped;
};

static nib_status copy_bytes(struct worker *worker, struct piece *piece) {
    const struct copy *copy = piece->subject;
    const char *data = (const char *)copy->entry->tensor.data + piece->range.begin;
    struct file_range place = {piece->range.begin, .bytes = piece->range.end - piece->range.begin};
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

// ---- Layers that stay float ------------------------------------------------------------------

nib_status nib_add_float(struct job *job, const nib_layer *layer, const char *reason) {
    const char *name = layer->name;
    if (layer->experts) // which engines know by their module
        name = nib_pool_print(&job->pool, "%.*sexperts", nib_experts_parent(name), name);
    if (!layer->experts || is_among(layer->name, "*.down_proj *.output_linear"))
        NEED(name && APPEND(&job->pool, &job->floats, const char *, name));
    nib_layer_report described = nib_describe_layer(layer);
    described.reason = reason;
    return nib_report_layer(job->report, described, NULL);
}

// ---- Quantized layers ------------------------------------------------------------------------

nib_status nib_plan_target(const struct job *job, struct target *target) {
    if (job->config->is_gguf) {
        nib_plan_gguf_target(target);
        return NIB_OK;
    }
    nib_widen_for_vllm(job, target);
    return nib_blame_on(job->context, target->source.name,
                        nib_stored_plan(job->context, &target->stored));
}

nib_status nib_add_target(struct job *job, struct target *target) {
    target->job = job;
    TRY(nib_plan_target(job, target));
    TRY(nib_format_describe(job->context, target->stored.format, &target->format));
    for (int role = 0; role < NIB_ROLES; role++) {
        const nib_array *array = &target->stored.tensors[role];
        if (!array->dtype) continue;
        nib_tensor tensor = {
            .name = nib_pool_print(&job->pool, "%s%s", target->source.name, array->suffix),
            .dtype = array->dtype,
            .rank = array->rank,
            .shape = array->shape,
            .bytes = array->bytes,
            .elements = 1,
        };
        for (size_t axis = 0; axis < array->rank; axis++) tensor.elements *= array->shape[axis];
        tensor.bits = (int)(8 * tensor.bytes / tensor.elements);
        TRY(nib_add_entry(job, tensor, &target->entries[role]));
    }
    NEED(APPEND(&job->pool, &job->targets, struct target *, target));
    return NIB_OK;
}

static nib_status plan_rows(nib_context *context, const struct target *target, int64_t rows,
                            nib_stored *stored) {
    *stored = target->stored;
    stored->experts = 0;
    stored->rows = rows;
    return nib_stored_plan(context, stored);
}

// The rows are exported as a small layer of their own. Each of its tensors then follows what the
// rows before it would make: along the first axis, or the last in GPTQ and AWQ.
nib_status nib_write_rows(struct worker *worker, const struct target *target,
                          const struct piece *piece, const nib_quantized *rows) {
    const nib_stored *whole = &target->stored;
    nib_stored before = {0}, own;
    if (piece->range.begin) TRY(plan_rows(worker->context, target, piece->range.begin, &before));
    TRY(plan_rows(worker->context, target, rows->rows, &own));
    for (int role = 0; role < NIB_ROLES; role++)
        if (own.tensors[role].dtype)
            NEED(own.tensors[role].data = nib_worker_take(worker, own.tensors[role].bytes));
    TRY(nib_blame_on(worker->context, target->source.name,
                     nib_export(worker->context, rows, &own, 0, 0)));

    int64_t shape[] = {whole->rows, whole->columns};
    own.tensors[NIB_SHAPE].data = shape;
    bool outputs_last = has_outputs_last(whole->convention);
    for (int role = 0; role < NIB_ROLES; role++) {
        const nib_array *array = &whole->tensors[role];
        if (!array->dtype || before.tensors[role].bytes == array->bytes) continue;
        int64_t lines = outputs_last && array->rank == 2 ? array->shape[0] : 1;
        struct file_range place = {before.tensors[role].bytes / lines, own.tensors[role].bytes,
                                   lines, array->bytes / lines};
        if (whole->experts) place.offset += piece->expert * (array->bytes / whole->experts);
        TRY(nib_write_entry(worker, target->job, target->entries[role], place,
                            own.tensors[role].data));
    }
    return NIB_OK;
}
