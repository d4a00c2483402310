// The two halves of nib_quantize. Between them, a caller may send planes into layouts.
#ifndef NIB_OPS_QUANTIZE_H
#define NIB_OPS_QUANTIZE_H

#include "ops/view.h"
#include "runtime/permutation.h"

struct quantize_call {
    struct view view;
    nib_quantize_options options;
    struct arrangement arrangement;
    struct region planes[VIEW_REGIONS]; // the memory that is written
};

// Checks the target and the options, and leaves every plane plain.
nib_status nib_begin_quantize(nib_context *context, const nib_quantized *quantized,
                              const nib_quantize_options *options, struct quantize_call *call);

nib_status nib_finish_quantize(nib_context *context, const nib_matrix *weights,
                               const struct quantize_call *call);

#endif
