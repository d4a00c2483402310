#include "container/checkpoint.h"
#include "container/watch.h"
#include "conventions/names.h"
#include "rewrite/measure.h"
#include "rewrite/originals.h"
#include "rewrite/report.h"
#include "runtime/numbers.h"
#include "runtime/options.h"

#include <inttypes.h>
#include <linkhash.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { PIECE_WEIGHTS = 4 << 20, PIECE_BYTES = 4 << 20 };

struct inspected {
    const nib_layer *layer;
    struct pairs pairs; // to compare
    struct energy energy;
    float global_scale;
    _Atomic int64_t bad_scales, bad_codes;
    _Atomic(char *) fault; // why its contents cannot be read, from malloc
};

// A tensor that is no part of a quantized weight.
struct scanned {
    const nib_tensor *tensor;
    const nib_tensor *original; // NULL unless their bytes can be compared
    _Atomic int64_t damage;
    atomic_bool differs;
};

struct inspection {
    nib_context *context;
    struct pool pool;
    const nib_checkpoint *checkpoint;
    nib_checkpoint *surveyed, *original; // which the inspection opened itself
    struct report *report;
    struct inspected *layers;
    size_t count;
    struct scanned *tensors; // one for each of the checkpoint's
    struct pairing pairing;
    struct list pieces;
};

// ---- Reading the layers ----------------------------------------------------------------------

static nib_status check_values(struct worker *worker, struct piece *piece, const nib_part *part) {
    struct inspected *inspected = piece->subject;
    nib_quantized quantized;
    int64_t bad_scales = 0, bad_codes = 0;
    TRY(nib_worker_read(worker, inspected->layer, part, &quantized));
    if (quantized.global_scale && piece->expert == 0 && piece->range.begin == 0)
        inspected->global_scale = *quantized.global_scale;
    TRY(nib_count_bad_scales(worker->context, &quantized, &bad_scales));
    TRY(nib_count_bad_codes(worker->context, &quantized, &bad_codes));
    inspected->bad_scales += bad_scales;
    inspected->bad_codes += bad_codes;
    return bad_scales ? NIB_OK : nib_quantized_check(worker->context, &quantized);
}

static nib_status inspect_piece(struct worker *worker, struct piece *piece) {
    struct inspected *inspected = piece->subject;
    const nib_layer *layer = inspected->layer;
    nib_part part = nib_matrix_part(&(struct matrix){.layer = layer}, piece->expert, piece->range);
    nib_status status = NIB_OK;
    if (!same(layer->convention, "float")) status = check_values(worker, piece, &part);
    const struct pairs *pairs = &inspected->pairs;
    for (size_t i = 0; i < pairs->count && i < COUNT(pairs->own) && status == NIB_OK; i++)
        status = nib_compare_piece(worker, piece, &pairs->own[i], &pairs->original[i]);
    nib_release_part(layer, &part);
    if (status == NIB_OK || status == NIB_OUT_OF_MEMORY) return status;
    char *fault = strdup(nib_last_error(worker->context));
    NEED(fault);
    free(atomic_exchange(&inspected->fault, fault));
    return NIB_OK;
}

static nib_status add_pieces(struct inspection *all, struct inspected *inspected) {
    const nib_layer *layer = inspected->layer;
    if (!layer->bytes || (same(layer->convention, "float") && !inspected->pairs.count))
        return NIB_OK;
    int64_t experts = larger(layer->experts, 1);
    int64_t step = nib_rows_for(PIECE_WEIGHTS, layer->columns, &(nib_format){.block_rows = 128});
    struct piece piece = {inspect_piece, inspected, .bytes = layer->bytes / experts,
                          .sum = &inspected->energy};
    for (; piece.expert < experts; piece.expert++)
        TRY(nib_add_pieces(&all->pool, &all->pieces, piece, layer->rows, step));
    return NIB_OK;
}

// ---- Reading the other tensors ---------------------------------------------------------------

static nib_status scan_piece(struct worker *worker, struct piece *piece) {
    (void)worker;
    struct scanned *scanned = piece->subject;
    const char *data = (const char *)scanned->tensor->data + piece->range.begin;
    int64_t bytes = piece->range.end - piece->range.begin;
    scanned->damage += nib_count_damage(scanned->tensor, data, bytes);
    if (scanned->original) {
        const char *other = (const char *)scanned->original->data + piece->range.begin;
        if (memcmp(data, other, (size_t)bytes) != 0) scanned->differs = true;
        nib_release_pages(other, (size_t)bytes);
    }
    nib_release_pages(data, (size_t)bytes);
    return NIB_OK;
}

static nib_status add_tensors(struct inspection *all) {
    size_t count = nib_checkpoint_tensor_count(all->checkpoint);
    NEED(all->tensors = nib_pool_take(&all->pool, count, sizeof *all->tensors));
    for (size_t i = 0; i < count; i++) {
        struct scanned *scanned = &all->tensors[i];
        const nib_tensor *original = NULL;
        const nib_tensor *tensor = scanned->tensor = nib_checkpoint_tensor_at(all->checkpoint, i);
        bool is_weight = nib_is_weight(tensor);
        if (is_weight && !same(tensor->layer->convention, "float")) continue;
        if (all->original && !is_weight) TRY(nib_pair_tensor(&all->pairing, tensor, &original));
        if (original && same(original->dtype, tensor->dtype)) scanned->original = original;
        struct piece piece = {scan_piece, scanned, .bytes = tensor->bytes};
        TRY(nib_add_pieces(&all->pool, &all->pieces, piece, tensor->bytes, PIECE_BYTES));
    }
    return NIB_OK;
}

// ---- Judging them ----------------------------------------------------------------------------

static nib_status report_count(struct inspection *all, const char *name, const char *what,
                               int64_t count) {
    if (!count) return NIB_OK;
    const char *message = nib_pool_print(&all->pool, "%s: %" PRId64, what, count);
    NEED(message);
    return nib_report_problem(all->report, name, message);
}

// AWQ and SmoothQuant change most norms on purpose, so other values get one note between them.
static nib_status report_tensors(struct inspection *all) {
    const char *first = NULL;
    size_t differing = 0;
    for (size_t i = 0; i < nib_checkpoint_tensor_count(all->checkpoint); i++) {
        const struct scanned *scanned = &all->tensors[i];
        const char *name = scanned->tensor->name;
        TRY(report_count(all, name, "values that are NaN or infinite", scanned->damage));
        if (scanned->differs && !scanned->damage && !differing++) first = name;
    }
    if (!first) return NIB_OK;
    const char *message = "its values differ from the original's";
    if (differing > 1)
        NEED(message = nib_pool_print(&all->pool, "%s, as do those of %zu more beside the layers",
                                      message, differing - 1));
    return nib_report_note(all->report, first, message);
}

static nib_status report_layer(struct inspection *all, const struct inspected *inspected) {
    const nib_layer *layer = inspected->layer;
    const char *fault = inspected->fault;
    if (fault) TRY(nib_report_problem(all->report, layer->name, fault));
    TRY(report_count(all, layer->name, "scales that are NaN or infinite", inspected->bad_scales));
    TRY(report_count(all, layer->name, "codes that are NaN", inspected->bad_codes));
    bool is_measured = inspected->pairs.count && !fault;
    struct energy energy = inspected->energy;
    if (is_measured && energy.total > 0 && energy.error == energy.total)
        TRY(nib_report_problem(all->report, layer->name, "it is all zeros, unlike the original"));
    return nib_report_layer(all->report, nib_describe_layer(layer),
                            is_measured ? &inspected->energy : NULL);
}

static bool have_one_order(const nib_layer *one, const nib_layer *other) {
    const nib_tensor *a = one->tensors[NIB_G_IDX], *b = other->tensors[NIB_G_IDX];
    return !a || !b || a->bytes != b->bytes || memcmp(a->data, b->data, (size_t)a->bytes) == 0;
}

static nib_status check_fusion(struct inspection *all, const struct inspected *first,
                               const struct inspected *other) {
    const char *name = other->layer->name, *partner = last_part(first->layer->name, '.');
    bool is_problem = false;
    const char *message = NULL;
    if (!same(first->layer->format, other->layer->format)) {
        NEED(message = nib_pool_print(&all->pool, "engines fuse it with %s, which is %s", partner,
                                      first->layer->format));
    } else if (first->global_scale != other->global_scale) {
        is_problem = true;
        NEED(message = nib_pool_print(
                 &all->pool, "its global scale is %.9g, but engines fuse it with %s, whose is %.9g",
                 (double)other->global_scale, partner, (double)first->global_scale));
    } else if (!have_one_order(first->layer, other->layer)) {
        NEED(message = nib_pool_print(&all->pool,
                                      "engines fuse it with %s, whose act-order differs", partner));
    }
    if (!message) return NIB_OK;
    return (is_problem ? nib_report_problem : nib_report_note)(all->report, name, message);
}

static int by_name(const void *name, const void *inspected) {
    return strcmp(name, ((const struct inspected *)inspected)->layer->name);
}

static bool is_sound(const struct inspected *one) {
    return one && !one->layer->fault && !one->fault && !one->bad_scales;
}

// Holds each sound layer against the first such one in its fused set.
static nib_status check_fusions(struct inspection *all) {
    for (const struct inspected *one = all->layers; one < all->layers + all->count; one++) {
        if (!is_sound(one)) continue;
        const struct inspected *first = NULL;
        for (size_t i = 0; !is_sound(first); i++)
            first = bsearch(one->layer->fused[i]->name, all->layers, all->count, sizeof *first,
                            by_name);
        if (first != one) TRY(check_fusion(all, first, one));
    }
    return NIB_OK;
}

// The files of a checkpoint that the caller opened were mapped before the watch began.
static nib_status watch_files(nib_context *context, const nib_checkpoint *checkpoint) {
    struct lh_entry *entry = NULL;
    struct stat file;
    lh_foreach(checkpoint->mappings, entry) {
        const struct mapping *source = lh_entry_v(entry);
        if (stat(source->path, &file) != 0) file = (struct stat){0};
        TRY(nib_watch_add(context, source, &file));
    }
    return NIB_OK;
}

// A type that stays llama.cpp's is no fault of the file, and gets one note.
static nib_status report_fault(struct inspection *all, const nib_layer *layer) {
    if (!layer->fault) return NIB_OK;
    if (!all->checkpoint->gguf || !layer_of(layer)->may_be_faulty)
        return nib_report_problem(all->report, layer->name, layer->fault);
    const char *note = nib_pool_print(
        &all->pool, "its %s layers are listed but not checked: nibblas leaves them to llama.cpp",
        layer->format);
    NEED(note);
    const nib_finding *notes = all->report->notes.items;
    for (size_t i = all->report->notes.count; i > 0 && !notes[i - 1].name; i--)
        if (same(notes[i - 1].message, note)) return NIB_OK;
    return nib_report_note(all->report, NULL, note);
}

static nib_status inspect(struct inspection *all, const char *path,
                          const nib_inspect_options *options) {
    NEED(all->report);
    TRY(nib_watch_begin(all->context));
    if (options->opened) TRY(watch_files(all->context, options->opened));
    if (!options->opened) TRY(nib_checkpoint_survey(all->context, path, &all->surveyed));
    all->checkpoint = options->opened ? options->opened : all->surveyed;
    const nib_config *config = nib_checkpoint_config(all->checkpoint);
    if (config->fault) TRY(nib_report_problem(all->report, NULL, config->fault));
    if (options->against) {
        TRY(nib_checkpoint_open(all->context, options->against, &all->original));
        if (config->is_gguf != nib_checkpoint_config(all->original)->is_gguf)
            return FAIL_IN(
                all->context, options->against, NIB_UNSUPPORTED,
                "GGUF and safetensors name and order their weights differently: compare "
                "two of one kind, such as a GGUF file and the float one it was made from");
        all->pairing =
            (struct pairing){&all->pool, all->report, all->checkpoint, .original = all->original};
        TRY(nib_pair_checkpoints(&all->pairing));
    }

    size_t layers = nib_checkpoint_layer_count(all->checkpoint);
    NEED(all->layers = nib_pool_take(&all->pool, layers, sizeof *all->layers));
    for (size_t i = 0; i < layers; i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(all->checkpoint, i);
        TRY(report_fault(all, layer));
        if (!layer->tensors[NIB_CODES] && (layer->members || layer->experts)) continue;
        struct inspected *inspected = &all->layers[all->count++];
        inspected->layer = layer;
        if (layer->fault) continue;
        if (all->original) TRY(nib_pair_layer(&all->pairing, layer, &inspected->pairs));
        TRY(add_pieces(all, inspected));
    }
    TRY(add_tensors(all));
    TRY(nib_run_pieces(all->context, &all->pieces, options->progress, options->progress_state));

    for (size_t i = 0; i < all->count; i++) TRY(report_layer(all, &all->layers[i]));
    TRY(report_tensors(all));
    TRY(check_fusions(all));
    all->report->shown.bytes = nib_tensor_bytes(all->checkpoint);
    all->report->shown.original_bytes = nib_tensor_bytes(all->original);
    return nib_report_sort(all->report, config->convention, all->original != NULL);
}

nib_status nib_inspect_checkpoint(nib_context *context, const char *path,
                                  const nib_inspect_options *options, nib_report **report) {
    if (report) *report = NULL;
    REQUIRE_CONTEXT(context);
    nib_inspect_options chosen;
    TRY(read_options(context, options, &chosen, sizeof chosen));
    struct inspection all = {.context = context, .report = nib_report_create()};
    nib_status status = nib_watch_check(context, inspect(&all, path, &chosen));
    nib_watch_end(context);
    for (size_t i = 0; i < all.count; i++) free(all.layers[i].fault);
    nib_checkpoint_close(all.surveyed);
    nib_checkpoint_close(all.original);
    nib_pool_release(&all.pool);
    return nib_report_deliver(context, status, all.report, report);
}
