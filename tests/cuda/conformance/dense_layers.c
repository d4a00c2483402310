// What a dense model needs beside its products: gated layers, and rows of its embedding.
#include "product.h"

#include <math.h>

// The gate (0) or the up (1) of a product's first layer, with its bias.
static nib_weight *pack_half(const struct product *product, int64_t half, nib_matrix *bias) {
    nib_quantized whole = layer_to_device(product, 0), part;
    int64_t rows = whole.rows / 2;
    must(gpu, nib_shard(gpu, &whole, (nib_range){half * rows, (half + 1) * rows},
                        (nib_range){0, whole.columns}, &part));
    *bias = product->device.biases[0];
    bias->data = (char *)bias->data + half * rows * (bias->dtype == NIB_F32 ? 4 : 2);
    bias->stride = bias->stride ? bias->stride : bias->columns;
    bias->columns = rows;
    return pack_in_graph(&part, 1);
}

// To the reference, a dense layer is one expert that every token chooses.
static void check_layer(const char *format, struct scenario scenario, bool apart,
                        nib_cuda_tuning tuning) {
    bool is_dense = scenario.experts == 1;
    begin_case("%s, %" PRId64 " tokens through %" PRId64 " experts, %s", format, scenario.rows,
               scenario.experts, apart ? "apart" : "together");
    set_tuning(tuning);
    struct product product = new_product(&scenario, format, either_half(3));
    for (int64_t token = 0; is_dense && token < scenario.rows; token++) {
        product.host.routing.ids[token] = 0;
        product.host.routing.weights[token] = 1;
    }
    load_product(&product, (enum layout)choice(LAYOUTS, 4));
    const struct problem *device = &product.device;
    nib_matrix gate_bias, up_bias = device->biases[0];
    nib_weight *gate = apart ? pack_half(&product, 0, &gate_bias) : NULL;
    nib_weight *up = apart ? pack_half(&product, 1, &up_bias) : product.packed.weights[0];
    const nib_weight *down = product.packed.weights[1];

    size_t bytes = 0;
    must(gpu, nib_mlp_scratch_size(gpu, gate, up, down, scenario.rows,
                                   is_dense ? 0 : scenario.top_k, &bytes));
    must(gpu, nib_reserve_scratch(gpu, bytes));
    nib_mlp_options options = {sizeof options, .activation = scenario.activation,
                               .gate_bias = apart ? &gate_bias : NULL, &up_bias,
                               &device->biases[1]};
    nib_matrix y = new_device_matrix(choice(3, 5) ? device->x.dtype : NIB_F32, scenario.rows,
                                     scenario.inputs, product.layout);
    IN_GRAPH(
        nib_mlp(gpu, gate, up, down, &device->x, is_dense ? NULL : &device->routing, &y, &options));
    nib_matrix got = matrix_to_host(&y);
    expect_accuracy(&product.host, &got);
    nib_weight_destroy(gate);
    if (apart) nib_weight_destroy(up);
    free_product(&product);
}

static void check_layers(const char *format) {
    static const struct {
        struct scenario scenario;
        nib_cuda_tuning tuning;
    } CASES[] = {
        {{"", MOE, 64, 64, 0, 1, NIB_BF16, NIB_SILU, true, .experts = 1, 1}},
        {{"", MOE, 37, 70, 0, 9, NIB_F16, NIB_GELU, true, .experts = 1, 1}, {.chunk_rows = 4}},
        {{"", MOE, 64, 64, 0, 70, NIB_BF16, NIB_GELU_TANH, true, .experts = 1, 1}},
        {{"", MOE, 48, 64, 0, 9, NIB_BF16, NIB_SILU, true, .experts = 1, 1}, {.cublas_rows = 4}},
        {{"", MOE, 40, 70, 0, 5, NIB_BF16, NIB_CLAMPED_SWIGLU, true, .experts = 3, 2}},
    };
    for (size_t i = 0; i < 2 * COUNT(CASES); i++)
        check_layer(format, CASES[i / 2].scenario, i % 2, CASES[i / 2].tuning);
}

// Each row must be within `bound` of the CPU's, or NaN if its id names none.
static void expect_rows(const nib_matrix *y, const nib_matrix *whole, const int32_t *ids,
                        double bound) {
    nib_matrix got = matrix_to_host(y);
    for (int64_t i = 0; i < got.rows; i++) {
        bool exists = ids[i] >= 0 && ids[i] < whole->rows;
        double squares = 0, errors = 0;
        int64_t nans = 0;
        for (int64_t k = 0; k < got.columns; k++) {
            double value = load_float(got.data, got.dtype, i * got.columns + k);
            double wanted =
                exists ? load_float(whole->data, whole->dtype, ids[i] * got.columns + k) : 0;
            squares += wanted * wanted;
            errors += (value - wanted) * (value - wanted);
            nans += isnan(value) != 0;
        }
        expect(exists ? sqrt(errors) <= bound * sqrt(squares) : nans == got.columns,
               "the row of id %" PRId32 " is off by %g", ids[i], sqrt(errors / squares));
    }
}

static void check_rows(const char *format) {
    static const int32_t IDS[] = {34, 0, -1, 17, 35, 16, INT32_MAX, 17, INT32_MIN};
    nib_format described = format_named(format);
    begin_case("%s, rows of an embedding", format);
    struct scenario scenario = {
        "", MATMUL, 35, 300, 0, 1, NIB_BF16, .shard = choice(2, 3), .act_order = choice(2, 4)};
    scenario.act_order &= suits_format(&scenario, &described);
    struct product product = new_product(&scenario, format, NIB_BF16);
    load_product(&product, (enum layout)choice(LAYOUTS, 5));
    const nib_quantized *host = &product.host.layers[0].quantized;
    nib_quantized planes = layer_to_device(&product, 0);
    nib_matrix whole = gaussian(either_half(6), host->rows, host->columns, 1);
    must(cpu, nib_dequantize(cpu, host, &whole));

    const int32_t *ids = to_device(IDS, sizeof IDS);
    nib_matrix y = new_device_matrix(whole.dtype, COUNT(IDS), whole.columns, product.layout);
    IN_GRAPH(nib_dequantize_rows(gpu, &planes, ids, &y));
    expect_rows(&y, &whole, IDS, 0);
    y = new_device_matrix(whole.dtype, COUNT(IDS), whole.columns, product.layout);
    IN_GRAPH(nib_gather_rows(gpu, product.packed.weights[0], ids, &y));
    expect_rows(&y, &whole, IDS, whole.dtype == NIB_F16 ? 1e-3 : 5e-3);
    free_product(&product);
}

void check_dense_layers(void) {
    for (size_t i = 0; format_at(i); i++) {
        if (!is_left_out(i, 24)) check_layers(format_at(i));
        check_rows(format_at(i));
    }
}
