#include "workload.h"

#include "buffers.h"

#include <string.h>

enum { ROUTED_EXPERTS = 64, TOP_K = 4, SOURCE_HEADS = 2, HEADS = 6, HEAD_BYTES = 250 };

struct workload new_workload(struct variant variant, struct shape shape) {
    struct workload workload = {0};
    for (enum operation operation = MATMUL; operation < OPERATIONS; operation++)
        workload.products[operation] = new_product(operation, variant, shape, NIB_F32);
    workload.floats = random_matrix(NIB_F32, shape.experts * shape.outputs, shape.inputs);
    workload.logits = random_matrix(NIB_F32, shape.tokens, ROUTED_EXPERTS);
    nib_matrix heads = random_matrix(NIB_BF16, shape.tokens, SOURCE_HEADS * HEAD_BYTES / 2);
    workload.heads = (nib_heads){heads.data, shape.tokens, SOURCE_HEADS, HEAD_BYTES};
    return with_own_outputs(&workload);
}

struct workload with_own_outputs(const struct workload *workload) {
    struct workload own = *workload;
    for (struct product *product = own.products; product < own.products + OPERATIONS; product++)
        product->y = new_matrix(product->y.dtype, product->y.rows, product->y.columns);
    const nib_quantized *like = &own.products[MATMUL_EXPERTS].layers[0].source;
    struct variant variant = {.format = like->format, .scale_dtype = like->scale_dtype};
    own.quantized = new_quantized(variant, like->experts, like->rows, like->columns);
    own.decoded = new_matrix(NIB_F32, own.floats.rows, own.floats.columns);
    int64_t tokens = own.logits.rows;
    own.routing = (nib_routing){new_buffer(tokens * TOP_K * 4, 4),
                                new_buffer(tokens * TOP_K * 4, 4), tokens, TOP_K};
    own.repeated =
        (nib_heads){new_buffer(tokens * HEADS * HEAD_BYTES, 1), tokens, HEADS, HEAD_BYTES};
    return own;
}

// A packed weight is opaque, so it is seen through a product.
static nib_status pack_and_multiply(nib_context *through, struct product product) {
    struct layer *layer = &product.layers[0];
    layer->weight = NULL;
    nib_status status = nib_pack(through, &layer->source, 1, NULL, &layer->weight);
    if (status == NIB_OK) status = run_product(through, &product);
    nib_weight_destroy(layer->weight);
    return status;
}

nib_status run_step(nib_context *through, const struct workload *workload, int step) {
    const struct product *experts = &workload->products[MATMUL_EXPERTS];
    switch (step) {
    case QUANTIZE: return nib_quantize(through, &workload->floats, &workload->quantized, NULL);
    case DEQUANTIZE: return nib_dequantize(through, &experts->layers[0].source, &workload->decoded);
    case PACK: return pack_and_multiply(through, *experts);
    case ROUTE: return nib_route(through, &workload->logits, &workload->routing, NULL);
    case REPEAT_HEADS:
        return nib_repeat_heads(through, &workload->heads, &workload->repeated, NIB_TILED);
    default: return run_product(through, &workload->products[step]);
    }
}

static uint64_t take(uint64_t hash, void *data, int64_t bytes) {
    hash = digest(hash, data, bytes);
    memset(data, 0xFF, bytes);
    return hash;
}

uint64_t take_output(uint64_t hash, const struct workload *workload, int step) {
    const nib_quantized *quantized = &workload->quantized;
    int64_t tokens = workload->routing.tokens;
    const nib_matrix *matrix = &workload->decoded;
    switch (step) {
    case QUANTIZE:
        hash = digest_quantized(hash, quantized);
        return take(hash, quantized->codes.data,
                    quantized->experts * quantized->codes.expert_bytes);
    case ROUTE:
        hash = take(hash, workload->routing.ids, tokens * TOP_K * 4);
        return take(hash, workload->routing.weights, tokens * TOP_K * 4);
    case REPEAT_HEADS: return take(hash, workload->repeated.data, tokens * HEADS * HEAD_BYTES);
    case DEQUANTIZE: break;
    default: matrix = &workload->products[step == PACK ? MATMUL_EXPERTS : step].y;
    }
    return take(hash, matrix->data, matrix_bytes(matrix));
}

uint64_t workload_bits(nib_context *through, const struct workload *workload) {
    struct workload copy = *workload;
    uint64_t hash = 0;
    for (int run = 0; run < STEPS + OPERATIONS; run++) {
        int step = run % STEPS;
        if (step < OPERATIONS)
            copy.products[step].precision = run < STEPS ? NIB_ACCURATE : NIB_FAST;
        if (run_step(through, &copy, step) != NIB_OK) return 0;
        hash = take_output(hash, &copy, step);
    }
    return hash;
}
