// Products that share x, and gated layers whose gate and up were packed apart.
#include "support/buffers.h"
#include "support/product.h"
#include "support/refusal.h"

#include <math.h>

static void assert_same_bits(const nib_matrix *a, const nib_matrix *b) {
    assert_memory_equal(a->data, b->data, matrix_bytes(a));
}

static nib_projection new_projection(struct variant variant, int64_t outputs, const nib_matrix *x) {
    nib_quantized source = random_quantized(variant, 1, outputs, x->columns);
    return (nib_projection){pack(&source), NULL, new_matrix(NIB_F32, x->rows, outputs)};
}

static void shared_products_have_the_bits_of_single_ones(void **state) {
    // More than a back end is handed at once, with another format among them.
    static const int64_t OUTPUTS[] = {70, 3, 33, 40, 17}, ROWS[] = {1, 7, 70};
    for (size_t i = 0; variant_at(i).format; i++) {
        nib_matrix x = random_matrix(i % 2 ? NIB_F32 : NIB_BF16, ROWS[i % COUNT(ROWS)], 300);
        set_element(&x, 0, 37, 1e4);
        nib_projection projections[COUNT(OUTPUTS)];
        for (size_t j = 0; j < COUNT(OUTPUTS); j++)
            projections[j] = new_projection(variant_at(j == 1 ? i / 2 : i), OUTPUTS[j], &x);
        nib_matrix bias = random_matrix(NIB_F16, 1, OUTPUTS[2]);
        projections[2].bias = &bias;
        for (nib_precision precision = NIB_ACCURATE; precision <= NIB_FAST; precision++) {
            set_case("%s, precision %d", variant_at(i).format, precision);
            OK(nib_matmul_shared(context, projections, COUNT(OUTPUTS), &x, precision));
            for (size_t j = 0; j < COUNT(OUTPUTS); j++) {
                nib_matrix y = new_matrix(NIB_F32, x.rows, OUTPUTS[j]);
                nib_matmul_options options = {sizeof options, precision, projections[j].bias};
                OK(nib_matmul(context, projections[j].weight, &x, &y, &options));
                assert_same_bits(&y, &projections[j].y);
            }
        }
        release_all();
    }
}

// The gate (0) or the up (1) of a weight that holds both.
static struct layer half_of(const struct layer *both, int64_t half) {
    int64_t rows = both->source.rows / 2;
    struct layer layer = {.bias = both->bias};
    OK(nib_shard(context, &both->source, (nib_range){half * rows, (half + 1) * rows},
                 (nib_range){0, both->source.columns}, &layer.source));
    layer.weight = pack(&layer.source);
    layer.bias.data = (float *)both->bias.data + half * rows;
    layer.bias.columns = rows;
    layer.bias.stride = 2 * rows;
    return layer;
}

static void assert_mlp_is_moe(struct variant variant, struct shape shape) {
    struct product moe = new_product(MOE, variant, shape, NIB_F32);
    const nib_routing *routing = shape.experts > 1 ? &moe.routing : NULL;
    for (int64_t token = 0; !routing && token < shape.tokens; token++) {
        moe.routing.ids[token] = 0;
        moe.routing.weights[token] = 1;
    }
    struct layer gate = half_of(moe.layers, 0), up = half_of(moe.layers, 1), *down = moe.layers + 1;
    nib_matrix y = new_matrix(NIB_F32, shape.tokens, shape.inputs);
    for (moe.precision = NIB_ACCURATE; moe.precision <= NIB_FAST; moe.precision++) {
        moe.moe_options.activation = moe.precision == NIB_FAST ? NIB_CLAMPED_SWIGLU : NIB_GELU;
        OK(run_product(context, &moe));
        nib_mlp_options options = {sizeof options, moe.precision, moe.moe_options.activation,
                                   .up_bias = &moe.layers->bias, .down_bias = &down->bias};
        OK(nib_mlp(context, NULL, moe.layers->weight, down->weight, &moe.x, routing, &y, &options));
        assert_same_bits(&y, &moe.y);

        options.gate_bias = &gate.bias;
        options.up_bias = &up.bias;
        set_element(&y, shape.tokens - 1, 0, NAN);
        OK(nib_mlp(context, gate.weight, up.weight, down->weight, &moe.x, routing, &y, &options));
        assert_same_bits(&y, &moe.y);
    }
    release_all();
}

static void a_layer_packed_apart_has_the_bits_of_one_packed_together(void **state) {
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        assert_mlp_is_moe(variant_at(i), (struct shape){9, 37, 70, 1, 1});
        assert_mlp_is_moe(variant_at(i), (struct shape){9, 37, 70, 3, 2});
    }
    set_case("more tokens than a row block holds");
    assert_mlp_is_moe(variant_at(0), (struct shape){801, 20, 32, 1, 1});
}

static void bad_shared_products(void **state) {
    nib_matrix x = random_matrix(NIB_F32, 2, 32);
    nib_projection two[] = {new_projection(variant_at(0), 32, &x),
                            new_projection(variant_at(0), 32, &x)};
    INVALID(nib_matmul_shared(context, NULL, 2, &x, NIB_FAST), "projections is NULL");
    INVALID(nib_matmul_shared(context, two, 0, &x, NIB_FAST), "count is 0");
    INVALID(nib_matmul_shared(context, two, 2, NULL, NIB_FAST), "x is NULL");
#define CALL nib_matmul_shared(context, two, 2, &x, NIB_FAST)
    INVALID_WITH(two[1].weight, NULL, CALL, "weight is NULL");
    INVALID_WITH(two[1].y.columns, 31, CALL, "y has 31 columns");
    INVALID_WITH(two[1].y.data, x.data, CALL, "overlaps x");
    INVALID_WITH(two[1].y.data, two[0].y.data, CALL, "overlaps another y");
    nib_matrix bias = {two[1].y.data, NIB_F32, 1, 32};
    INVALID_WITH(two[0].bias, &bias, CALL, "overlaps the bias");
#undef CALL
}

static void bad_layers(void **state) {
    struct product moe = new_product(MOE, variant_at(0), (struct shape){2, 8, 32, 3, 2}, NIB_F32);
    struct layer half = half_of(moe.layers, 0);
    const nib_weight *gate = half.weight, *up = half.weight, *down = moe.layers[1].weight;
    const nib_routing *routing = &moe.routing;
    nib_mlp_options options = {sizeof options};
#define CALL nib_mlp(context, gate, up, down, &moe.x, routing, &moe.y, &options)
    OK(CALL);
    INVALID_WITH(up, NULL, CALL, "up is NULL");
    INVALID_WITH(gate, NULL, CALL, "expected 16");
    INVALID_WITH(gate, moe.layers->weight, CALL, "gate is [3, 16, 32], but up is [3, 8, 32]");
    INVALID_WITH(routing, NULL, CALL, "the weights have 3 experts");
    INVALID_WITH(options.activation, NIB_RELU2, CALL, "relu2 has none");
    INVALID_WITH(options.up_bias, &moe.layers->bias, CALL, "up_bias has 16 columns");
    INVALID_WITH(moe.y.data, moe.x.data, CALL, "overlaps x");
#undef CALL
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(shared_products_have_the_bits_of_single_ones),
        TEST(a_layer_packed_apart_has_the_bits_of_one_packed_together),
        REFUSAL_TEST(bad_shared_products),
        REFUSAL_TEST(bad_layers),
    };
    return RUN_ON_EVERY_TIER(tests);
}
