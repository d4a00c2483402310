#include "rewrite/report.h"

#include "conventions/names.h"

#include <math.h>
#include <stdlib.h>

struct report *nib_report_create(void) { return calloc(1, sizeof(struct report)); }

void nib_report_destroy(nib_report *report) {
    if (report) nib_pool_release(&((struct report *)report)->pool);
    free(report);
}

static nib_status keep(struct report *report, const char **text) {
    if (*text) NEED(*text = nib_pool_print(&report->pool, "%s", *text));
    return NIB_OK;
}

static double relative_error(const struct energy *energy) {
    if (!energy) return NAN;
    double ratio = energy->error == 0 ? 0 : energy->error / energy->total;
    return isnan(ratio) ? INFINITY : sqrt(ratio);
}

nib_layer_report nib_describe_layer(const nib_layer *layer) {
    return (nib_layer_report){layer->name, layer->format,  layer->experts,
                              layer->rows, layer->columns, .bytes = layer->bytes};
}

static nib_status count_format(struct report *report, const nib_layer_report *layer) {
    nib_format_report *format = report->formats.items;
    size_t i = 0;
    while (i < report->formats.count && !same(format[i].format, layer->format)) i++;
    if (i == report->formats.count)
        NEED(APPEND(&report->pool, &report->formats, nib_format_report, .format = layer->format));
    format = (nib_format_report *)report->formats.items + i;
    format->layers++;
    format->weights += layer->rows * layer->columns * (layer->experts ? layer->experts : 1);
    format->bytes += layer->bytes;
    return NIB_OK;
}

nib_status nib_report_layer(struct report *report, nib_layer_report layer,
                            const struct energy *energy) {
    TRY(keep(report, &layer.name));
    TRY(keep(report, &layer.format));
    TRY(keep(report, &layer.reason));
    layer.error = relative_error(energy);
    if (energy && !is_among(layer.format, "bf16 f16 f32")) {
        report->energy.error += energy->error;
        report->energy.total += energy->total;
        report->shown.error_is_estimate |= energy->is_estimate;
    }
    NEED(nib_pool_append(&report->pool, &report->layers, &layer, sizeof layer));
    return layer.format[0] ? count_format(report, &layer) : NIB_OK;
}

nib_status nib_report_planned(struct report *report, nib_planned_layer layer) {
    TRY(keep(report, &layer.name));
    TRY(keep(report, &layer.format));
    NEED(nib_pool_append(&report->pool, &report->planned, &layer, sizeof layer));
    return NIB_OK;
}

static nib_status add_finding(struct report *report, struct list *list, nib_finding finding) {
    TRY(keep(report, &finding.name));
    TRY(keep(report, &finding.message));
    NEED(nib_pool_append(&report->pool, list, &finding, sizeof finding));
    return NIB_OK;
}

nib_status nib_report_problem(struct report *report, const char *name, const char *message) {
    size_t length = name ? strlen(name) : 0; // the reader's messages begin with it
    if (name && strncmp(message, name, length) == 0 && strncmp(message + length, ": ", 2) == 0)
        message += length + 2;
    return add_finding(report, &report->problems, (nib_finding){name, message});
}

nib_status nib_report_note(struct report *report, const char *name, const char *message) {
    return add_finding(report, &report->notes, (nib_finding){name, message});
}

nib_status nib_report_tally(struct report *report, struct tally tally, const char *what) {
    if (!tally.count) return NIB_OK;
    const char *note =
        nib_pool_print(&report->pool, "%s: %zu, such as this one", what, tally.count);
    NEED(note);
    return nib_report_note(report, tally.first, note);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const nib_layer_report *)left)->name, ((const nib_layer_report *)right)->name);
}

// Layers that were not measured come last.
static int worst_first(const void *left, const void *right) {
    double a = fmax(((const nib_layer_report *)left)->error, -1);
    double b = fmax(((const nib_layer_report *)right)->error, -1);
    return a == b ? by_name(left, right) : a > b ? -1 : 1;
}

static int most_weights_first(const void *left, const void *right) {
    const nib_format_report *a = left, *b = right;
    return a->weights == b->weights  ? strcmp(a->format, b->format)
           : a->weights > b->weights ? -1
                                     : 1;
}

static int by_name_and_set(const void *left, const void *right) {
    const nib_planned_layer *a = left, *b = right;
    int order = strcmp(a->name, b->name);
    return order ? order : (a->fused > b->fused) - (a->fused < b->fused);
}

static void merge_planned(struct list *planned) {
    nib_planned_layer *layers = planned->items, *last = layers;
    qsort(layers, planned->count, sizeof *layers, by_name_and_set);
    for (size_t i = 1; i < planned->count; i++) {
        if (same(layers[i].name, last->name))
            last->bytes += layers[i].bytes;
        else
            *++last = layers[i];
    }
    planned->count = (size_t)(last - layers) + 1;
}

nib_status nib_report_sort(struct report *report, const char *convention, bool by_error) {
    if (report->planned.count) merge_planned(&report->planned);
    if (report->layers.count)
        qsort(report->layers.items, report->layers.count, sizeof(nib_layer_report),
              by_error ? worst_first : by_name);
    if (report->formats.count)
        qsort(report->formats.items, report->formats.count, sizeof(nib_format_report),
              most_weights_first);
    report->shown.convention = convention;
    return keep(report, &report->shown.convention);
}

nib_status nib_report_deliver(nib_context *context, nib_status status, struct report *report,
                              nib_report **wanted) {
    if (status != NIB_OK || !wanted) {
        nib_report_destroy(report ? &report->shown : NULL);
        return status == NIB_OUT_OF_MEMORY ? FAIL(context, status, "out of memory") : status;
    }
    nib_report *shown = *wanted = &report->shown;
    shown->layers = report->layers.items;
    shown->layer_count = report->layers.count;
    shown->formats = report->formats.items;
    shown->format_count = report->formats.count;
    shown->problems = report->problems.items;
    shown->problem_count = report->problems.count;
    shown->notes = report->notes.items;
    shown->note_count = report->notes.count;
    shown->planned = report->planned.items;
    shown->planned_count = report->planned.count;
    shown->error = relative_error(report->energy.total != 0 ? &report->energy : NULL);
    return NIB_OK;
}

int64_t nib_tensor_bytes(const nib_checkpoint *checkpoint) {
    int64_t bytes = 0;
    for (size_t i = 0; i < nib_checkpoint_tensor_count(checkpoint); i++)
        bytes += nib_checkpoint_tensor_at(checkpoint, i)->bytes;
    return bytes;
}
