#include "summary.h"

#include "matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SHORT_TABLE = 40 };

// A layer, or several that are alike, with the worst of their errors.
struct line {
    nib_layer_report layer;
    int64_t count;
    char *pattern; // the name, with "*" for each number that is a part of its own
};

static int64_t weights_of(const nib_layer_report *layer) {
    return layer->rows * layer->columns * (layer->experts ? layer->experts : 1);
}

static double bits_per_weight(int64_t bytes, int64_t weights) {
    return 8 * (double)bytes / (double)weights;
}

static char *pattern_of(const char *name) {
    char *pattern = allocate(1, (int64_t)strlen(name) + 1, 1), *end = pattern;
    for (const char *next = name; *next;) {
        size_t digits = next > name && next[-1] == '.' ? strspn(next, "0123456789") : 0;
        bool is_number = digits && (next[digits] == '.' || !next[digits]);
        *end++ = (char)(is_number ? '*' : *next);
        next += is_number ? digits : 1;
    }
    *end = '\0';
    return pattern;
}

static int by_kind(const void *left, const void *right) {
    const struct line *a = left, *b = right;
    const nib_layer_report *x = &a->layer, *y = &b->layer;
    int order = strcmp(a->pattern, b->pattern);
    if (!order) order = strcmp(x->format, y->format);
    if (!order) order = strcmp(x->reason ? x->reason : "", y->reason ? y->reason : "");
    int64_t one[] = {x->experts, x->rows, x->columns}, other[] = {y->experts, y->rows, y->columns};
    return order ? order : memcmp(one, other, sizeof one);
}

static struct phrase in_percent(const nib_report *report, double error) {
    if (isnan(error)) return phrase("%s", "");
    return phrase("%s%.2f%%", report->error_is_estimate ? "~" : "", 100 * error);
}

static void print_line(const nib_report *report, const struct line *line, bool has_errors) {
    const nib_layer_report *layer = &line->layer;
    struct phrase shape = phrase("%" PRId64 " x %" PRId64, layer->rows, layer->columns);
    if (layer->experts) shape = phrase("%" PRId64 " x %s", layer->experts, shape.text);
    int64_t weights = line->count * weights_of(layer);
    printf("%6" PRId64 "  %-17s %-20s %8s %6s  ", line->count,
           layer->format[0] ? layer->format : "?", shape.text, in_bytes((double)layer->bytes).text,
           weights ? phrase("%.2f", bits_per_weight(layer->bytes, weights)).text : "");
    if (has_errors) printf("%7s  ", in_percent(report, layer->error).text);
    print_text(stdout, line->count > 1 ? line->pattern : layer->name);
    if (layer->reason) printf("  (%s)", layer->reason);
    putchar('\n');
}

void print_layers(const nib_report *report, bool each) {
    size_t count = report->layer_count;
    bool merges = !each && count > SHORT_TABLE, has_errors = false;
    struct line *lines = allocate(1, (int64_t)count, sizeof *lines);
    for (size_t i = 0; i < count; i++) {
        lines[i] = (struct line){report->layers[i], 1, pattern_of(report->layers[i].name)};
        has_errors |= !isnan(report->layers[i].error);
    }
    if (merges) qsort(lines, count, sizeof *lines, by_kind);

    printf("%6s  %-17s %-20s %8s %6s  %s%s\n", "layers", "format", "shape", "size", "bits",
           has_errors ? "  error  " : "", "name");
    for (size_t first = 0, next = 1; first < count; first = next++) {
        struct line *line = &lines[first];
        for (; merges && next < count && by_kind(line, &lines[next]) == 0; next++) {
            line->count++;
            line->layer.bytes += lines[next].layer.bytes;
            line->layer.error = fmax(line->layer.error, lines[next].layer.error);
        }
        print_line(report, line, has_errors);
    }
    putchar('\n');
    for (size_t i = 0; i < count; i++) free(lines[i].pattern);
    free(lines);
}

static nib_format_report all_formats(const nib_report *report) {
    nib_format_report all = {.format = "all"};
    for (size_t i = 0; i < report->format_count; i++) {
        all.layers += report->formats[i].layers;
        all.weights += report->formats[i].weights;
        all.bytes += report->formats[i].bytes;
    }
    return all;
}

static void print_format(const nib_format_report *format) {
    printf("%-11s %s, %s, %s", format->format, counted(format->layers, "layer").text,
           counted(format->weights, "weight").text, in_bytes((double)format->bytes).text);
    if (format->weights)
        printf(", %.2f bits per weight", bits_per_weight(format->bytes, format->weights));
    putchar('\n');
}

void print_formats(const nib_report *report) {
    printf("%-11s %s\n", "convention", report->convention);
    for (size_t i = 0; i < report->format_count; i++) print_format(&report->formats[i]);
    nib_format_report all = all_formats(report);
    if (report->format_count > 1) print_format(&all);
    printf("%-11s %s", "size", in_bytes((double)report->bytes).text);
    if (report->original_bytes) printf(", from %s", in_bytes((double)report->original_bytes).text);
    putchar('\n');
    if (!isnan(report->error))
        printf("%-11s %s of the quantized weights' norm%s\n", "error",
               in_percent(report, report->error).text,
               report->error_is_estimate ? " (an estimate; inspect --against measures it)" : "");
}

static void print_list(const char *label, const nib_finding *findings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        printf("%-11s ", label);
        if (findings[i].name) {
            print_text(stdout, findings[i].name);
            printf(": ");
        }
        print_text(stdout, findings[i].message);
        putchar('\n');
    }
}

void print_findings(const nib_report *report) {
    print_list("note", report->notes, report->note_count);
    print_list("problem", report->problems, report->problem_count);
}

static void write_size(json_object *json, int64_t weights, int64_t bytes) {
    add_integer(json, "weights", weights);
    add_integer(json, "bytes", bytes);
    add_number(json, "bits_per_weight", bits_per_weight(bytes, weights));
}

static json_object *layer_as_json(const nib_layer_report *layer, bool is_estimate) {
    json_object *json = new_object();
    add_string(json, "name", layer->name);
    add_string(json, "format", layer->format[0] ? layer->format : NULL);
    json_object *shape = add_array(json, "shape");
    if (layer->experts) add_integer(shape, NULL, layer->experts);
    add_integer(shape, NULL, layer->rows);
    add_integer(shape, NULL, layer->columns);
    write_size(json, weights_of(layer), layer->bytes);
    add_number(json, "error", layer->error);
    add_boolean(json, "error_is_estimate", is_estimate && !isnan(layer->error));
    add_string(json, "reason", layer->reason);
    return json;
}

static void write_findings(json_object *list, const nib_finding *findings, size_t count) {
    for (size_t i = 0; i < count; i++) {
        json_object *finding = new_object();
        add_string(finding, "name", findings[i].name);
        add_string(finding, "message", findings[i].message);
        add_finished(list, finding);
    }
}

void write_report(json_object *json, const nib_report *report) {
    nib_format_report all = all_formats(report);
    add_string(json, "convention", report->convention);
    add_integer(json, "bytes", report->bytes);
    add_number(json, "bits_per_weight", bits_per_weight(all.bytes, all.weights));
    if (report->original_bytes) add_integer(json, "original_bytes", report->original_bytes);
    add_number(json, "error", report->error);
    add_boolean(json, "error_is_estimate", report->error_is_estimate);
    json_object *formats = add_object(json, "formats"), *layers = add_array(json, "layers");
    for (size_t i = 0; i < report->format_count; i++) {
        json_object *format = add_object(formats, report->formats[i].format);
        add_integer(format, "layers", report->formats[i].layers);
        write_size(format, report->formats[i].weights, report->formats[i].bytes);
    }
    for (size_t i = 0; i < report->layer_count; i++)
        add_finished(layers, layer_as_json(&report->layers[i], report->error_is_estimate));
    write_findings(add_array(json, "problems"), report->problems, report->problem_count);
    write_findings(add_array(json, "notes"), report->notes, report->note_count);
}
