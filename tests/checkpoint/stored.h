// Weights in a convention's tensors, in guarded buffers.
#ifndef TESTS_STORED_H
#define TESTS_STORED_H

#include "support/arrays.h"
#include "support/buffers.h"
#include "support/harness.h"

#include <nibblas/conventions.h>

// A request for nib_stored_plan. With `stacked`, the tensors have an axis of experts.
nib_stored request_for(const char *convention, const nib_quantized *weight, bool stacked);

// Plans the request, and gives each tensor a buffer.
nib_stored allocate_stored(nib_stored request);

nib_quantized import_part(const nib_stored *stored, const nib_part *part);

nib_quantized expert_of(nib_quantized weight, int64_t expert);

// A part with its ranges filled in, which cuts anywhere.
nib_part random_part(const nib_quantized *whole);
nib_part whole_part(const nib_quantized *whole);

// Fails unless `found` holds the values of that part of `whole`, which are `decoded`.
void assert_holds(const nib_quantized *found, const nib_quantized *whole, const double *decoded,
                  nib_part part, double tolerance);

#endif
