// One description of the three products, so that each property is tested on all of them.
#ifndef TESTS_PRODUCT_H
#define TESTS_PRODUCT_H

#include "arrays.h"

enum operation { MATMUL, MATMUL_EXPERTS, MOE, OPERATIONS };
extern const char *const OPERATION_NAMES[OPERATIONS];

// For MOE, `outputs` is the intermediate size. MATMUL ignores the last two.
struct shape {
    int64_t tokens, outputs, inputs, experts, top_k;
};

// Everything that a call takes, open to change. The layers are gate_up and down for MOE;
// the other operations have only the first.
struct product {
    enum operation operation;
    struct layer {
        nib_quantized source;
        nib_weight *weight;
        nib_matrix bias; // absent if it has no rows
    } layers[2];
    nib_matrix x, y;
    nib_routing routing;
    nib_precision precision;
    nib_matmul_options matmul_options; // run_product fills in the precision and the biases
    nib_moe_options moe_options;
};

// Random weights, biases, inputs and routing, with about one slot in eight skipped.
struct product new_product(enum operation operation, struct variant variant, struct shape shape,
                           nib_dtype dtype);

// Gives the product new inputs, routing and output for another number of tokens.
void set_tokens(struct product *product, int64_t tokens);

nib_weight *pack(const nib_quantized *source);

// These two assert nothing, so any thread may call them.
nib_status run_product(nib_context *through, const struct product *product);
nib_status product_scratch_size(nib_context *through, const struct product *product, size_t *bytes);

// Runs the product in both precisions, and hashes what it writes to a compact y.
uint64_t product_bits(const struct product *product);

#endif
