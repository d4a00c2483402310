// One call of every operation, for tests that vary the surroundings and compare the bits.
#ifndef TESTS_WORKLOAD_H
#define TESTS_WORKLOAD_H

#include "product.h"

// The steps from 0 to OPERATIONS - 1 are the products.
enum { QUANTIZE = OPERATIONS, DEQUANTIZE, PACK, ROUTE, REPEAT_HEADS, STEPS };

struct workload {
    struct product products[OPERATIONS];
    nib_matrix floats, decoded; // what QUANTIZE reads, and what DEQUANTIZE writes
    nib_quantized quantized;    // what QUANTIZE writes
    nib_matrix logits;
    nib_routing routing;
    nib_heads heads, repeated;
};

struct workload new_workload(struct variant variant, struct shape shape);

// Reads the same inputs and weights, and writes elsewhere.
struct workload with_own_outputs(const struct workload *workload);

// The rest assert nothing, so any thread may call them.
nib_status run_step(nib_context *through, const struct workload *workload, int step);

// Folds what a step wrote into a hash, and wipes it, so that a later run cannot pass on it.
uint64_t take_output(uint64_t hash, const struct workload *workload, int step);

// Hashes what every step writes, in both precisions. Zero means that a step failed.
uint64_t workload_bits(nib_context *through, const struct workload *workload);

#endif
