// Quantizing and dequantizing must give the CPU's bytes.
#include "product.h"

#include <math.h>
#include <string.h>

// Two blocks of 128 each way, with ragged ends.
enum { EXPERTS = 2, TALL = 131, SHORT = 17, COLUMNS = 171 };

// The sign and payload of a NaN are the hardware's own affair.
static bool same_values(const nib_matrix *a, const nib_matrix *b) {
    for (int64_t i = 0; i < a->rows * a->columns; i++) {
        double left = load_float(a->data, a->dtype, i), right = load_float(b->data, b->dtype, i);
        if (isnan(left) ? !isnan(right) : left != right || !signbit(left) != !signbit(right))
            return false;
    }
    return true;
}

static void check_dequantizer(const struct layer *layer, const nib_quantized *device) {
    int64_t rows = device->experts * device->rows;
    nib_dtype dtype = (nib_dtype)choice(3, 9);
    nib_matrix decoded = new_device_matrix(dtype, rows, device->columns, choice(LAYOUTS, 10));
    IN_GRAPH(nib_dequantize(gpu, device, &decoded));
    nib_matrix got = matrix_to_host(&decoded), wanted = new_matrix(dtype, rows, device->columns);
    keep_on_host(wanted.data);
    must(cpu, nib_dequantize(cpu, &layer->quantized, &wanted));
    expect(same_values(&got, &wanted), "dequantizing to %s differs from the CPU's",
           dtype_name(dtype));
}

// The last row, just short of bf16's largest value, where codes could overflow.
static void add_vast_row(const nib_matrix *weights) {
    for (int64_t k = 0; weights->dtype != NIB_F16 && k < weights->columns; k++) {
        int64_t at = (weights->rows - 1) * weights->columns + k;
        store_float(weights->data, weights->dtype, at,
                    3.38e38 * tanh(2 * load_float(weights->data, weights->dtype, at)));
    }
}

// The row before it, in blocks of 32 whose largest values are the least few subnormals.
static void add_least_row(const nib_matrix *weights) {
    for (int64_t k = 0; k < weights->columns; k++) {
        int64_t steps = k % 2 * (1 + k / 32);
        store_float(weights->data, weights->dtype, (weights->rows - 2) * weights->columns + k,
                    ldexp((double)steps, -149));
    }
}

// Puts weights within a rounding of the ties between codes, where an inexact quotient would show.
// Each row is made for one way of dividing a block's extremes into steps.
static void add_ties(const nib_matrix *weights) {
    static const double STEPS[] = {7, 7.5, 127, 127.5, 448};
    for (int64_t row = 0; row < weights->rows; row++) {
        int64_t first = row * weights->columns;
        double largest = 1 + fabs(load_float(weights->data, weights->dtype, first));
        double steps = STEPS[row % COUNT(STEPS)];
        for (int64_t k = 0; k < weights->columns; k++) {
            double level = k % 16 < 2 ? steps : fmin((double)random_below(&seed, 64) / 2, steps);
            store_float(weights->data, weights->dtype, first + k,
                        (k % 2 ? -largest : largest) * level / steps);
        }
    }
}

enum values { GAUSSIAN, EXTREME, TIED };

struct shape {
    int64_t experts, rows, columns;
};

static void check_quantizer(const char *format, struct shape shape, nib_dtype dtype,
                            nib_rounding rounding, enum values values) {
    static const char *const NAMES[] = {"Gaussian", "extreme", "tied"};
    bool is_extreme = values == EXTREME;
    static const float GIVEN_SCALES[EXPERTS] = {0.01f, 3e-4f}, GIVEN_LARGEST[EXPERTS] = {7, 300};
    begin_case("quantizing %" PRId64 " x %" PRId64 " x %" PRId64 " %s %s to %s, rounding %d",
               shape.experts, shape.rows, shape.columns, NAMES[values], dtype_name(dtype), format,
               rounding);
    nib_matrix weights = gaussian(dtype, shape.experts * shape.rows, shape.columns, 1);
    nib_format described = format_named(format);
    if (is_extreme && has_f16_range(&described) && dtype != NIB_F16) return; // the CPU refuses
    if (is_extreme) add_extremes(&weights), add_vast_row(&weights), add_least_row(&weights);
    if (values == TIED) add_ties(&weights);
    struct layer wanted = new_layer(cpu, format, &weights, shape.experts);
    struct layer got = new_layer(cpu, format, &weights, shape.experts);
    nib_quantize_options options = {sizeof options, rounding};
    if (wanted.format.has_global_scale && shape.experts == EXPERTS && choice(2, 2))
        options.global_scale = GIVEN_SCALES;
    else if ((wanted.format.has_global_scale || strcmp(format, "fp8-tensor") == 0) &&
             shape.experts == EXPERTS && choice(2, 5))
        options.largest = GIVEN_LARGEST;
    must(cpu, nib_quantize(cpu, &weights, &wanted.quantized, &options));

    options.global_scale = to_device(options.global_scale, sizeof GIVEN_SCALES);
    options.largest = to_device(options.largest, sizeof GIVEN_LARGEST);
    nib_matrix source = matrix_to_device(&weights, choice(LAYOUTS, 3));
    nib_quantized device = new_device_planes(&wanted, choice(LAYOUTS, 4));
    IN_GRAPH(nib_quantize(gpu, &source, &device, &options));
    planes_to_host(&device, &got);
    if (expect(same_planes(&got, &wanted), "the bytes differ from the CPU's") &&
        rounding == NIB_ROUNDING_DEFAULT && values != TIED)
        check_dequantizer(&wanted, &device);
    nib_quantized_release(cpu, &wanted.quantized);
    nib_quantized_release(cpu, &got.quantized);
}

// Scales whose dtype is not the usual one, in planes that the library allocates.
static void check_scale_dtype(const char *format, nib_dtype scale_dtype) {
    begin_case("quantizing to %s with %s scales", format, dtype_name(scale_dtype));
    nib_matrix weights = gaussian((nib_dtype)((scale_dtype + 1) % 3), SHORT, COLUMNS, 1);
    nib_quantized device = {format, SHORT, COLUMNS, 1, .scale_dtype = scale_dtype};
    struct layer wanted = {device, format_named(format)};
    must(cpu, nib_quantized_sizes(cpu, &device, &wanted.sizes));
    struct layer got = wanted;
    must(cpu, nib_quantized_allocate(cpu, &wanted.quantized));
    must(cpu, nib_quantized_allocate(cpu, &got.quantized));
    must(gpu, nib_quantized_allocate(gpu, &device));
    quantize_layer(cpu, &wanted, &weights, NIB_ROUNDING_DEFAULT);
    nib_matrix source = matrix_to_device(&weights, COMPACT);
    IN_GRAPH(nib_quantize(gpu, &source, &device, NULL));
    planes_to_host(&device, &got);
    expect(same_planes(&got, &wanted), "the bytes differ from the CPU's");
    nib_quantized_release(gpu, &device);
    nib_quantized_release(cpu, &wanted.quantized);
    nib_quantized_release(cpu, &got.quantized);
}

static void check_views(const char *format) {
    static const struct scenario VIEWS[] = {
        {"a shard", MATMUL_EXPERTS, 30, 90, 0, 1, NIB_F16, .shard = true},
        {"act-order", MATMUL_EXPERTS, 5, 1300, 0, 1, NIB_BF16, .act_order = true},
    };
    nib_format described = format_named(format);
    for (size_t i = 0; i < COUNT(VIEWS); i++) {
        if (!suits_format(&VIEWS[i], &described)) continue;
        begin_case("dequantizing %s, %s", VIEWS[i].name, format);
        struct product product = new_product(&VIEWS[i], format, NIB_F16);
        nib_quantized view = layer_to_device(&product, 0);
        check_dequantizer(&product.host.layers[0], &view);
        free_product(&product);
    }
}

static void check_roundings(const char *format) {
    // Aligned rows take a path of their own, even if they end within a block.
    static const int64_t WIDTHS[] = {COLUMNS, 200, 256};
    nib_scale_kind scale = format_named(format).scale;
    int64_t rows = format_named(format).block_rows == 1 ? SHORT : TALL;
    for (nib_dtype dtype = NIB_F32; dtype <= NIB_BF16; dtype++) {
        for (nib_rounding rule = NIB_ROUNDING_DEFAULT; rule <= NIB_ROUNDING_SEARCH; rule++) {
            bool is_for_mx = rule != NIB_ROUNDING_DEFAULT && rule != NIB_ROUNDING_SEARCH;
            if (is_for_mx && scale != NIB_SCALE_E8M0) continue;
            for (enum values values = GAUSSIAN; values <= EXTREME; values++)
                check_quantizer(format, (struct shape){EXPERTS, rows, WIDTHS[choice(3, 1)]}, dtype,
                                rule, values);
        }
        if (scale != NIB_SCALE_FLOAT) continue;
        check_scale_dtype(format, dtype);
        check_quantizer(format, (struct shape){1, 40, 128}, dtype, NIB_ROUNDING_DEFAULT, TIED);
    }
    check_quantizer(format, (struct shape){3, 1, 1}, NIB_F16, NIB_ROUNDING_SEARCH, GAUSSIAN);
}

// Rows that a few warps share, and one that is too long for a block's registers.
static void check_long_rows(const char *format) {
    static const struct shape SHAPES[] = {{1, 3, 9001}, {2, 2, 2088}, {1, 1, 32800}};
    nib_format described = format_named(format);
    size_t count = described.scale && !described.block_columns ? COUNT(SHAPES) : 1;
    for (size_t i = 0; i < count; i++)
        check_quantizer(format, SHAPES[i], NIB_BF16, NIB_ROUNDING_DEFAULT, GAUSSIAN);
}

void check_quantizers(void) {
    for (size_t f = 0; format_at(f); f++) {
        check_roundings(format_at(f));
        check_long_rows(format_at(f));
        check_views(format_at(f));
    }
}

// A real layer, and more experts than one launch takes.
void check_large_quantizers(void) {
    static const struct shape SHAPES[] = {{262200, 1, 2}, {1, 262200, 130}, {2, 2880, 2880}};
    for (size_t f = 0; format_at(f); f++)
        for (size_t i = 0; i < COUNT(SHAPES); i++)
            check_quantizer(format_at(f), SHAPES[i], NIB_BF16, NIB_ROUNDING_DEFAULT, GAUSSIAN);
}
