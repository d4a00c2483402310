// The arrays that the caller supplies for single layers: importances, and quantized weights. Those
// of a stack also serve its members.
#ifndef NIB_REWRITE_SUPPLIES_H
#define NIB_REWRITE_SUPPLIES_H

#include "rewrite/job.h"

#define REQUIRE_ITEMS(job, items, count)                                                           \
    REQUIRE((job)->context, (job)->options.items || !(job)->options.count,                         \
            "options." #items " is null, but " #count " is %zu", (job)->options.count)

// Checks them against the input, and opens any imatrix.
nib_status nib_read_supplies(struct job *job);

// As struct quantizer takes it, from the options or the imatrix; or NULL.
nib_status nib_importance_for(struct job *job, const nib_layer *layer,
                              const void *const **importance);

// NULL if the layer is to be rounded. For a member, it may be the whole stack's.
const nib_quantized *nib_given_for(const struct job *job, const nib_layer *layer);

// Views the part of a given layer, which lies in one expert. Any thread may call it.
nib_status nib_view_given(nib_context *context, const struct job *job, const nib_layer *layer,
                          const nib_part *part, nib_quantized *rows);

#endif
