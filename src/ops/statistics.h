// Checks the statistics of a layer's inputs that nib_quantize may be given.
#ifndef NIB_OPS_STATISTICS_H
#define NIB_OPS_STATISTICS_H

#include "ops/quantize.h"

// Points whichever statistics `options` has at `checked`, whose stride is filled in.
nib_status nib_check_statistics(nib_context *context, const struct quantize_call *call,
                                nib_quantize_options *options, nib_matrix *checked);

#endif
