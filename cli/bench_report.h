// What `nibblas bench` found, as text or as JSON.
#ifndef NIBBLAS_CLI_BENCH_REPORT_H
#define NIBBLAS_CLI_BENCH_REPORT_H

#include "json.h"
#include "model.h"
#include "settings.h"
#include "timing.h"

// Routing, and two products in each precision, at every row count.
enum { MAX_TIMINGS = (1 + 2 * PRECISIONS) * MAX_LIST };

// The layers of one shape in one format, or the sum of several such sections.
struct section {
    const char *format;
    char name[120];
    int64_t layers, transposed_layers;
    int64_t outputs, inputs; // zero in a sum
    int64_t weights, source_bytes, packed_bytes;
    double quantize_seconds;
    struct energy energy;
    struct timing timings[MAX_TIMINGS]; // of one layer; in a sum, of a pass through them all
    size_t timing_count;
};

struct report {
    const struct settings *settings;
    json_object *json, *sections; // with --json
    int64_t broken_promises;
};

// `model` is all zeros for a built-in layer.
void begin_report(struct report *report, const struct machine *machine, const struct model *model);
void report_section(struct report *report, const struct section *section);
void end_report(struct report *report);

#endif
