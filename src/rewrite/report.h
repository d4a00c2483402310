// Collects a nib_report. Every string is copied.
#ifndef NIB_REWRITE_REPORT_H
#define NIB_REWRITE_REPORT_H

#include "rewrite/workers.h"

struct report {
    nib_report shown;
    struct pool pool;
    struct list layers, formats, problems, notes, planned;
    struct energy energy;
};

// NULL when out of memory.
struct report *nib_report_create(void);

nib_layer_report nib_describe_layer(const nib_layer *layer);

// `energy` is NULL if the layer was not measured.
nib_status nib_report_layer(struct report *report, nib_layer_report layer,
                            const struct energy *energy);

// Those of one name become one layer, with the sum of their bytes and the least `fused`.
nib_status nib_report_planned(struct report *report, nib_planned_layer layer);

nib_status nib_report_problem(struct report *report, const char *name, const char *message);
nib_status nib_report_note(struct report *report, const char *name, const char *message);

// Layers of some kind, for a note that counts them and names the first.
struct tally {
    size_t count;
    const char *first;
};

static inline void add_to_tally(struct tally *tally, const char *name) {
    if (!tally->count++) tally->first = name;
}

nib_status nib_report_tally(struct report *report, struct tally tally, const char *what);

nib_status nib_report_sort(struct report *report, const char *convention, bool by_error);

// Ends a public call: gives the report to the caller, or destroys it.
nib_status nib_report_deliver(nib_context *context, nib_status status, struct report *report,
                              nib_report **wanted);

int64_t nib_tensor_bytes(const nib_checkpoint *checkpoint);

#endif
