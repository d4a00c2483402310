// The three products against float64, in every format and down every path.
#include "product.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum grouping { UNEVEN, EVEN, IN_ORDER, ONE_EMPTY };

struct path {
    struct scenario scenario;
    nib_cuda_tuning tuning;
    enum grouping grouping; // of act-order
    double deviation;       // of the first layer's weights, if not the usual one
    int64_t x_stride;       // for a single row
    bool nan_row, nan_weight;
    bool reaches_cublas; // so its types and layout must be those that cuBLASLt takes
    bool y_like_x;       // which lets a block store from its registers, and take another tile
    int64_t repeats;     // of the scenario's tokens, of which only the first need a reference
};

#define DENSE(name, outputs, inputs, rows, ...)                                                    \
    {name, MATMUL, outputs, inputs, 0, rows, __VA_ARGS__}
#define EXPERTS(name, outputs, inputs, rows, ...)                                                  \
    {name, MATMUL_EXPERTS, outputs, inputs, 0, rows, __VA_ARGS__}
#define LAYER(name, outputs, inputs, rows, ...) {name, MOE, outputs, inputs, 0, rows, __VA_ARGS__}

static const struct path DENSE_PATHS[] = {
    {DENSE("one weight", 1, 1, 1)},
    {DENSE("whole blocks", 128, 256, 8)},
    {DENSE("many outputs", 601, 40, 3, .bias = true)},
    {DENSE("many inputs", 19, 4201, 2)},
    {DENSE("many rows", 9, 70, 131, .bias = true)},
    {DENSE("shard", 67, 203, 11, .shard = true)},
    {DENSE("act-order", 67, 400, 5, .act_order = true)},
    {DENSE("even act-order", 20, 576, 3, .act_order = true), .grouping = EVEN},
    {DENSE("g_idx in order", 20, 400, 3, .act_order = true), .grouping = IN_ORDER},
    {DENSE("an empty group", 20, 400, 3, .act_order = true), .grouping = ONE_EMPTY},
    {DENSE("outliers", 67, 200, 4, .outliers = true)},
    {DENSE("NaN", 140, 150, 10), .nan_row = true, .nan_weight = true},
    {DENSE("uneven splits", 70, 1300, 3, .bias = true), {.splits = 3}},
    {DENSE("too many splits", 33, 600, 18), {.splits = 16}},
    {DENSE("chunks", 40, 131, 23, .shard = true), {.chunk_rows = 9}},
    {DENSE("cuBLASLt", 200, 136, 20, .bias = true),
     {.cublas_rows = 1, .strip_outputs = 64},
     .reaches_cublas = true},
    {DENSE("cuBLASLt on a shard", 72, 203, 7, .shard = true),
     {.cublas_rows = 1, .chunk_rows = 4},
     .nan_row = true,
     .reaches_cublas = true},
    {DENSE("cuBLASLt in act-order", 72, 300, 6, .act_order = true),
     {.cublas_rows = 1},
     .nan_weight = true,
     .reaches_cublas = true},
    {DENSE("cuBLASLt if it can", 67, 75, 5, .bias = true), {.cublas_rows = 1}},
    // The emulated one declines 13 rows.
    {DENSE("cuBLASLt declines", 72, 64, 13, .bias = true), {.cublas_rows = 1}},
};

static const struct path EXPERT_PATHS[] = {
    {EXPERTS("one token", 70, 300, 1, .bias = true)},
    {EXPERTS("many tokens", 35, 80, 45, .bias = true)},
    {EXPERTS("act-order", 35, 280, 4, .act_order = true)},
    {EXPERTS("shard", 35, 90, 6, .shard = true), {.chunk_rows = 7}, .nan_row = true},
    {EXPERTS("splits", 35, 700, 2, .experts = 3, .top_k = 2), {.splits = 2}},
    {LAYER("silu", 40, 70, 19), {.chunk_rows = 24}, .nan_row = true},
    {LAYER("act-order", 136, 144, 2, .act_order = true, .experts = 3, .top_k = 2)},
    {LAYER("swiglu", 33, 64, 5, .activation = NIB_CLAMPED_SWIGLU, .bias = true,
           .interleaved = true)},
};

// These differ only in steps that every format shares.
static const struct path ANY_FORMAT_PATHS[] = {
    {LAYER("gelu", 33, 64, 5, .activation = NIB_GELU, .bias = true)},
    {LAYER("gelu_tanh", 33, 64, 5, .activation = NIB_GELU_TANH, .weight_on_input = true)},
    {LAYER("biased input", 33, 64, 5, .bias = true, .weight_on_input = true)},
    {LAYER("relu2", 75, 64, 5, .activation = NIB_RELU2, .bias = true)},
    {LAYER("shard", 50, 67, 4, .shard = true)},
    {LAYER("splits", 520, 600, 1, .experts = 2, .top_k = 2), {.splits = 2}},
    {LAYER("a chunk under one token", 20, 64, 3), {.chunk_rows = 1}},
    {LAYER("one expert", 20, 64, 70, .experts = 1, .top_k = 1)},
    {LAYER("many experts", 8, 16, 3, .experts = 300, .top_k = 8)},
    {LAYER("activations over f16", 70, 64, 3), .deviation = 2e3},
    {LAYER("activations under f16", 70, 64, 3), .deviation = 4e-6},
    {DENSE("a vast stride", 20, 64, 1), .x_stride = (int64_t)1 << 36},
    {EXPERTS("thousands of experts", 1, 16, 5, .experts = 4100, .top_k = 3)},
    {EXPERTS("many slots", 8, 16, 97, .experts = 40, .top_k = 4), .repeats = 3},
};

static const struct path REAL_PATHS[] = {
    {DENSE("decoding", 4096, 4096, 1)},
    {DENSE("a batch", 1024, 14336, 5, .bias = true), .repeats = 3},
    {DENSE("a short prompt", 4100, 2880, 3), .repeats = 67},
    {DENSE("act-order", 2048, 4096, 3, .act_order = true), .repeats = 211},
    {DENSE("a long prompt", 4096, 4096, 3, .bias = true), .repeats = 1367},
    {DENSE("a wide prompt", 9000, 1024, 3, .bias = true), .y_like_x = true, .repeats = 200},
    {DENSE("more rows than a grid is high", 16, 40, 11), {.tile = "8x64"}, .repeats = 50000},
    {DENSE("more tiles than a grid is high", 16, 40, 11), {.tile = "8x32 sm90"}, .repeats = 50000},
    {LAYER("decoding", 1024, 2880, 2, .experts = 8, .top_k = 4)},
    {LAYER("a long prompt", 256, 512, 61, .experts = 32, .top_k = 4), .repeats = 150},
};

static void *repeated(const void *data, size_t bytes, int64_t repeats) {
    if (!data) return NULL;
    char *made = keep_on_host(allocate(repeats, (int64_t)bytes, 1));
    for (int64_t i = 0; i < repeats; i++) memcpy(made + (size_t)i * bytes, data, bytes);
    return made;
}

static void repeat_tokens(struct problem *problem, int64_t repeats) {
    nib_routing *routing = &problem->routing;
    size_t slot_bytes = (size_t)(routing->tokens * routing->top_k) * sizeof(float);
    problem->x.data = repeated(problem->x.data, matrix_bytes(&problem->x), repeats);
    routing->ids = repeated(routing->ids, slot_bytes, repeats);
    routing->weights = repeated(routing->weights, slot_bytes, repeats);
    problem->x.rows *= repeats;
    routing->tokens *= repeats;
}

static void replace_weights(const struct product *product, const struct path *path) {
    const struct layer *layer = &product->trial.wholes[0];
    const nib_quantized *shape = &layer->quantized;
    nib_matrix weights = gaussian(path->scenario.dtype, shape->experts * shape->rows,
                                  shape->columns, path->deviation ? path->deviation : 0.2);
    if (path->nan_weight) store_float(weights.data, weights.dtype, 4 * weights.columns - 1, NAN);
    quantize_layer(cpu, layer, &weights, NIB_ROUNDING_DEFAULT);
}

static void regroup(const struct product *product, enum grouping grouping) {
    int32_t *g_idx = product->trial.g_idx[0];
    const struct layer *layer = &product->host.layers[0];
    for (int64_t k = 0; k < layer->quantized.columns; k++) {
        int64_t place = grouping == EVEN ? k * 37 % layer->quantized.columns : k;
        if (grouping != ONE_EMPTY) g_idx[k] = (int32_t)(place / layer->format.block_columns);
        if (grouping == ONE_EMPTY && g_idx[k] == 1) g_idx[k] = 0;
    }
}

static void check_path(struct path path, const char *format, nib_dtype x_dtype) {
    struct scenario *scenario = &path.scenario;
    nib_format described = format_named(format);
    if (!suits_format(scenario, &described)) return;
    scenario->dtype = (nib_dtype)choice(3, 3);
    nib_dtype y_dtype = choice(2, 4) ? NIB_F32 : (nib_dtype)choice(3, 5);
    enum layout layout = (enum layout)choice(LAYOUTS, 6);
    if (path.y_like_x) y_dtype = x_dtype, layout = COMPACT;
    if (path.reaches_cublas) {
        scenario->dtype = y_dtype = y_dtype == NIB_F32 ? NIB_F32 : x_dtype;
        layout = layout == ASKEW ? PADDED : layout;
    }
    if (path.deviation) scenario->dtype = y_dtype = NIB_F32;
    begin_case("%s (%s), %s with %s scales, %s x, layout %d", OPERATION_NAMES[scenario->operation],
               scenario->name, format, dtype_name(scenario->dtype), dtype_name(x_dtype), layout);

    struct product product = new_product(scenario, format, x_dtype);
    if (path.nan_row) store_float(product.host.x.data, x_dtype, 3 * scenario->inputs, NAN);
    if (path.nan_weight || path.deviation) replace_weights(&product, &path);
    if (path.grouping != UNEVEN) regroup(&product, path.grouping);
    struct problem distinct = product.host;
    if (path.repeats) repeat_tokens(&product.host, path.repeats);
    set_tuning(path.tuning);
    load_product(&product, layout);
    if (path.x_stride) product.device.x.stride = path.x_stride;
    int64_t earlier_products = cublas_products();
    nib_matrix y = run_product(&product, y_dtype);
    expect_accuracy(&distinct, &y);
    if (path.reaches_cublas && earlier_products >= 0)
        expect(cublas_products() > earlier_products, "it did not go to cuBLASLt");
    free_product(&product);
}

static void check_in_every_format(const struct path *paths, size_t count) {
    for (size_t f = 0; format_at(f); f++)
        for (size_t i = 0; i < count; i++)
            if (!is_left_out(f + i, 3)) check_path(paths[i], format_at(f), either_half(7));
}

void check_matmul(void) { check_in_every_format(DENSE_PATHS, COUNT(DENSE_PATHS)); }
void check_real_sizes(void) { check_in_every_format(REAL_PATHS, COUNT(REAL_PATHS)); }

void check_experts(void) {
    check_in_every_format(EXPERT_PATHS, COUNT(EXPERT_PATHS));
    size_t formats = 1;
    while (format_at(formats)) formats++;
    for (size_t i = 0; i < 2 * COUNT(ANY_FORMAT_PATHS); i++)
        check_path(ANY_FORMAT_PATHS[i / 2], format_at(i % formats), i % 2 ? NIB_F16 : NIB_BF16);
}

// Every compiled kernel: a tile and a bit in each direction, and K past the deepest pipeline.
void check_tiles(void) {
    for (size_t t = 0; nib_cuda_tile_at(t); t++) {
        const char *tile = nib_cuda_tile_at(t);
        char *separator = NULL;
        int64_t rows = strtol(tile, &separator, 10), outputs = strtol(separator + 1, NULL, 10);
        for (size_t f = 0; format_at(f); f++) {
            for (nib_dtype dtype = NIB_F16; dtype <= NIB_BF16; dtype++) {
                if (is_left_out(f + 2 * t + dtype, 11)) continue;
                // A case is long in one direction at a time, which keeps the emulator quick.
                int direction = (int)(f + t + dtype) % 3;
                struct path path = {DENSE(tile, direction == 0 ? outputs + 3 : outputs - 1,
                                          direction == 1 ? 1160 : 280,
                                          direction == 2 ? rows + 1 : rows, .bias = true),
                                    {.tile = tile, .splits = 1 + choice(2, 8)}};
                check_path(path, format_at(f), dtype);
            }
        }
        // The last three have sizes and types that let a product apply the activation.
        const struct scenario layers[] = {
            LAYER(tile, 40, 70, 30, .experts = 2, .top_k = 2),
            LAYER(tile, 64, 128, 37, .experts = 3, .top_k = 2, .activation = NIB_GELU_TANH),
            LAYER(tile, 192, 64, 9, .experts = 3, .top_k = 2, .bias = true),
            LAYER(tile, 64, 64, 9, .activation = NIB_CLAMPED_SWIGLU, .bias = true,
                  .interleaved = true),
        };
        for (size_t i = 0; i < COUNT(layers); i++)
            check_path((struct path){layers[i], {.tile = tile, .splits = 1 + choice(2, 8)}},
                       format_at(0), NIB_BF16);
        check_path((struct path){EXPERTS(tile, 36, 64, 25, .bias = true),
                                 {.tile = tile},
                                 .y_like_x = true},
                   format_at(0), either_half(7));
        check_path(
            (struct path){DENSE(tile, 5 * outputs - 2, 64, rows + rows / 2 + 3, .bias = true),
                          {.tile = tile},
                          .y_like_x = true},
            format_at(0), either_half(7));
    }
}
