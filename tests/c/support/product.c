#include "product.h"

#include "buffers.h"
#include "harness.h"

#include <math.h>

const char *const OPERATION_NAMES[OPERATIONS] = {"matmul", "matmul_experts", "moe"};

nib_weight *pack(const nib_quantized *source) {
    nib_weight *weight = NULL;
    OK(nib_pack(context, source, 1, NULL, &weight));
    return keep(weight);
}

static struct layer new_layer(struct variant variant, int64_t experts, int64_t rows,
                              int64_t columns, nib_dtype dtype) {
    struct layer layer = {.source = random_quantized(variant, experts, rows, columns)};
    layer.weight = pack(&layer.source);
    layer.bias = random_matrix(dtype, experts, rows);
    return layer;
}

struct product new_product(enum operation operation, struct variant variant, struct shape shape,
                           nib_dtype dtype) {
    if (operation == MATMUL) shape.experts = shape.top_k = 1;
    struct product product = {.operation = operation,
                              .x.dtype = dtype,
                              .routing.top_k = shape.top_k,
                              .matmul_options.size = sizeof(nib_matmul_options),
                              .moe_options.size = sizeof(nib_moe_options)};
    int64_t rows = operation == MOE ? 2 * shape.outputs : shape.outputs;
    product.layers[0] = new_layer(variant, shape.experts, rows, shape.inputs, dtype);
    if (operation == MOE)
        product.layers[1] = new_layer(variant, shape.experts, shape.inputs, shape.outputs, dtype);
    set_tokens(&product, shape.tokens);
    return product;
}

void set_tokens(struct product *product, int64_t tokens) {
    nib_weight_info first = nib_weight_describe(product->layers[0].weight);
    nib_routing *routing = &product->routing;
    int64_t slots = tokens * routing->top_k;
    product->x = random_matrix(product->x.dtype, tokens, first.columns);
    product->y = product->operation == MOE ? new_matrix(product->x.dtype, tokens, first.columns)
                                           : new_matrix(product->x.dtype, slots, first.rows);
    routing->tokens = tokens;
    routing->ids = new_buffer(slots * 4, 4);
    routing->weights = new_buffer(slots * 4, 4);
    for (int64_t slot = 0; slot < slots; slot++) {
        bool skipped = product->operation != MATMUL && random_below(8) == 0;
        routing->ids[slot] = skipped ? -1 : (int32_t)random_below(first.experts);
        routing->weights[slot] = skipped ? NAN : (float)random_between(0.1, 1);
    }
}

static const nib_matrix *bias_of(const struct layer *layer) {
    return layer->bias.rows ? &layer->bias : NULL;
}

nib_status run_product(nib_context *through, const struct product *product) {
    const struct layer *layers = product->layers;
    if (product->operation == MOE) {
        nib_moe_options options = product->moe_options;
        options.precision = product->precision;
        options.gate_up_bias = bias_of(&layers[0]);
        options.down_bias = bias_of(&layers[1]);
        return nib_moe(through, layers[0].weight, layers[1].weight, &product->x, &product->routing,
                       &product->y, &options);
    }
    nib_matmul_options options = product->matmul_options;
    options.precision = product->precision;
    options.bias = bias_of(&layers[0]);
    if (product->operation == MATMUL)
        return nib_matmul(through, layers[0].weight, &product->x, &product->y, &options);
    return nib_matmul_experts(through, layers[0].weight, &product->x, &product->routing,
                              &product->y, &options);
}

nib_status product_scratch_size(nib_context *through, const struct product *product,
                                size_t *bytes) {
    const nib_weight *first = product->layers[0].weight;
    int64_t tokens = product->routing.tokens, top_k = product->routing.top_k;
    if (product->operation == MATMUL) return nib_matmul_scratch_size(through, first, tokens, bytes);
    if (product->operation == MATMUL_EXPERTS)
        return nib_matmul_experts_scratch_size(through, first, tokens, top_k, bytes);
    return nib_moe_scratch_size(through, first, product->layers[1].weight, tokens, top_k, bytes);
}

uint64_t product_bits(const struct product *product) {
    struct product copy = *product;
    uint64_t hash = 0;
    for (copy.precision = NIB_ACCURATE; copy.precision <= NIB_FAST; copy.precision++) {
        OK(run_product(context, &copy));
        hash = digest(hash, copy.y.data, matrix_bytes(&copy.y));
    }
    return hash;
}
