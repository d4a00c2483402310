// Products with every choice drawn at random, against the float64 reference.
#include "length.h"
#include "stored.h"
#include "support/pools.h"
#include "support/reference.h"

#include <math.h>
#include <stdio.h>

enum { FORMAT_BYTES = 32, FEW = 16, TINY_INTERMEDIATE = 32 };

static bool one_in(int64_t count) { return random_below(count) == 0; }
static nib_dtype any_dtype(void) { return (nib_dtype)random_below(NIB_BF16 + 1); }

// Mostly up to `usual`, and often a whole number of vectors.
static int64_t any_length(int64_t usual, int64_t most) {
    int64_t length = 1 + random_below(one_in(12) ? most : usual);
    return one_in(4) ? (length + 15) / 16 * 16 : length;
}

static struct variant any_variant(char name[FORMAT_BYTES]) {
    static const char *const KINDS[][2] = {{"", ""}, {"u", ""}, {"u", "-offset"}};
    if (one_in(3)) {
        const char *const *kind = KINDS[random_below(COUNT(KINDS))];
        (void)snprintf(name, FORMAT_BYTES, "%sint%d-g%d%s", kind[0], one_in(2) ? 4 : 8,
                       16 * (1 + (int)random_below(one_in(2) ? 4 : 20)), kind[1]);
        return (struct variant){name, any_dtype(), one_in(2)};
    }
    int64_t count = 0;
    while (nib_format_at(count)) count++;
    return (struct variant){nib_format_at(random_below(count)), any_dtype(), false};
}

// Some columns of a wider matrix, or all of it.
static nib_matrix any_matrix(nib_dtype dtype, int64_t rows, int64_t columns) {
    nib_matrix matrix = random_matrix(dtype, rows, columns + (one_in(2) ? random_below(20) : 0));
    matrix.stride = matrix.columns;
    matrix.data = (char *)matrix.data + (matrix.columns - columns) * dtype_bytes(dtype);
    matrix.columns = columns;
    return matrix;
}

// Places a range of `length` in an axis, and gives the axis's length.
static int64_t any_cut(int64_t length, int64_t margin, nib_range *range) {
    range->begin = one_in(3) ? random_below(margin) : 0;
    range->end = range->begin + length;
    return range->end + (one_in(3) ? random_below(20) : 0);
}

static void pack_in_parts(struct layer *layer) {
    const nib_quantized *source = &layer->source;
    nib_quantized parts[2] = {*source};
    int64_t cut = one_in(4) ? random_below(source->rows) : 0;
    nib_range columns = {0, source->columns};
    if (cut) {
        OK(nib_shard(context, source, (nib_range){0, cut}, columns, &parts[0]));
        OK(nib_shard(context, source, (nib_range){cut, source->rows}, columns, &parts[1]));
    }
    OK(nib_pack(context, parts, cut ? 2 : 1, NULL, &layer->weight));
    keep(layer->weight);
}

// Makes the layer from a shard of a larger weight, and gives its values.
static const double *any_layer(struct variant variant, int64_t experts, int64_t rows,
                               int64_t columns, struct layer *layer) {
    nib_part part = {.experts = {0, experts}};
    int64_t all_rows = any_cut(rows, one_in(10) ? 140 : 10, &part.rows);
    int64_t all_columns = any_cut(columns, one_in(5) ? 140 : 40, &part.columns);
    nib_quantized whole = random_quantized(variant, experts, all_rows, all_columns);
    if (one_in(2)) whole.g_idx_stride = 0;
    OK(nib_shard(context, &whole, part.rows, part.columns, &layer->source));
    pack_in_parts(layer);
    if (one_in(2)) layer->bias = any_matrix(any_dtype(), experts, rows);

    const double *decoded = decode(&whole);
    assert_holds(&layer->source, &whole, decoded, part, 0x1p-23);
    double *values = new_buffer(experts * rows * columns * 8, 8), *next = values;
    for (int64_t expert = 0; expert < experts; expert++)
        for (int64_t n = part.rows.begin; n < part.rows.end; n++)
            for (int64_t k = part.columns.begin; k < part.columns.end; k++)
                *next++ = decoded[(expert * all_rows + n) * all_columns + k];
    return values;
}

static nib_moe_options any_moe_options(int64_t experts) {
    static const nib_swiglu TIGHT = {1.3F, 0.4F, 0.5F};
    nib_moe_options options = {.size = sizeof options};
    options.activation = (nib_activation)random_below(NIB_RELU2 + 1);
    options.interleaved = options.activation != NIB_RELU2 && one_in(2);
    options.weight_on_input = one_in(4);
    if (options.activation == NIB_CLAMPED_SWIGLU && one_in(2)) options.swiglu = &TIGHT;
    if (one_in(4)) {
        options.global_experts = experts + random_below(4);
        int32_t *map = new_buffer(options.global_experts * 4, 4);
        for (int64_t id = 0; id < options.global_experts; id++)
            map[id] = (int32_t)random_below(experts + 1) - 1;
        options.expert_map = map;
    }
    return options;
}

// Some ids name no expert.
static void route_anyhow(struct product *product, int64_t experts) {
    nib_routing *routing = &product->routing;
    int64_t slots = routing->tokens * routing->top_k;
    routing->ids = new_buffer(slots * 4, 4);
    routing->weights = new_buffer(slots * 4, 4);
    for (int64_t slot = 0; slot < slots; slot++) {
        bool is_wild = product->operation != MATMUL && one_in(6);
        routing->ids[slot] =
            (int32_t)(is_wild ? random_below(experts + 6) - 2 : random_below(experts));
        routing->weights[slot] = (float)random_between(0.1, 1);
    }
}

static void add_outliers(const nib_matrix *x) {
    for (int64_t row = 0; row < x->rows; row++)
        for (int64_t k = random_below(32); k < x->columns; k += 1 + random_below(64))
            set_element(x, row, k, random_between(-200, 200));
}

// Whether zero points or offsets far from the middle put a tenth of the weight's energy in the
// means of its outputs. These then repeat one rounding error, which docs/numerics.md allows for.
static bool outputs_are_alike(const nib_quantized *source, const double *values) {
    if (!source->zeros.data) return false;
    double in_means = 0, in_all = 0;
    for (int64_t n = 0; n < source->experts * source->rows; n++) {
        double sum = 0;
        for (int64_t k = 0; k < source->columns; k++, values++) {
            sum += *values;
            in_all += *values * *values;
        }
        in_means += sum * sum / (double)source->columns;
    }
    return in_means > in_all / 10;
}

// The worst shares of their bounds, over the cases where each bound is promised.
static struct errors worst_seen;

static void check_case(int64_t number) {
    seed_random((uint64_t)number);
    set_placement((enum placement)random_below(PLACEMENTS));
    OK(nib_set_threads(context, 1 + (int)random_below(5)));
    struct product product = {.operation = (enum operation)random_below(OPERATIONS),
                              .matmul_options.size = sizeof(nib_matmul_options)};
    bool dense = product.operation == MATMUL, moe = product.operation == MOE;
    int64_t experts = dense ? 1 : 1 + random_below(3), top_k = dense ? 1 : 1 + random_below(3);
    int64_t rows = any_length(moe ? 40 : 80, 200), columns = any_length(moe ? 80 : 140, 700);
    int64_t tokens = any_length(dense ? 12 : 4, 400000 / (rows * columns * top_k + 3000) + 1);
    char names[2][FORMAT_BYTES];
    struct variant first = any_variant(names[0]), second = any_variant(names[1]);
    set_case("number %ld: %s of %s, %ld x %ld, %ld tokens", number,
             OPERATION_NAMES[product.operation], first.format, rows, columns, tokens);

    if (moe) product.moe_options = any_moe_options(experts);
    bool has_gate = moe && product.moe_options.activation != NIB_RELU2;
    const double *weights[2] = {
        any_layer(first, experts, has_gate ? 2 * rows : rows, columns, &product.layers[0])};
    if (moe) weights[1] = any_layer(second, experts, columns, rows, &product.layers[1]);
    product.routing = (nib_routing){.tokens = tokens, .top_k = top_k};
    route_anyhow(&product, experts);
    bool by_slot = product.operation == MATMUL_EXPERTS && one_in(2), has_outliers = one_in(8);
    product.x = any_matrix(any_dtype(), by_slot ? tokens * top_k : tokens, columns);
    if (has_outliers) add_outliers(&product.x);
    nib_dtype dtype = has_outliers ? NIB_F32 : any_dtype();
    product.y = moe ? any_matrix(dtype, tokens, columns) : any_matrix(dtype, tokens * top_k, rows);

    struct errors errors = measure_errors(&product, weights);
    bool averages_out = rows >= FEW && columns >= FEW && !has_outliers;
    bool alike = outputs_are_alike(&product.layers[0].source, weights[0]) ||
                 (moe && outputs_are_alike(&product.layers[1].source, weights[1]));
    for (int p = 0; p < 2; p++) {
        if (!averages_out) errors.typical[p] = 0;
        double most_typical = alike && p == NIB_FAST ? 3 : 1;
        // docs/numerics.md lists these too as going past the table.
        if (moe && rows <= TINY_INTERMEDIATE && p == NIB_FAST) most_typical = fmax(most_typical, 2);
        if (errors.typical[p] > most_typical || errors.worst[p] > 1)
            fail_msg("precision %d: the errors are %g and %g times their bounds", p,
                     errors.typical[p], errors.worst[p]);
        worst_seen.typical[p] = fmax(worst_seen.typical[p], errors.typical[p]);
        worst_seen.worst[p] = fmax(worst_seen.worst[p], errors.worst[p]);
    }
    release_all();
}

static void random_products_keep_their_bounds(void **state) {
    static int64_t number; // each tier goes on from the last one's cases
    int64_t tiers = 1;
    while (nib_isa_at(tiers)) tiers++;
    use_context((nib_context_options){.parallel_for = in_reverse});
    for (int64_t i = 0; i * tiers < (is_long_run() ? 100000 : 600); i++) check_case(++number);
    set_case("number %ld; the largest shares of the bounds: accurate %.2f and %.2f, fast %.2f and "
             "%.2f",
             number, worst_seen.typical[NIB_ACCURATE], worst_seen.worst[NIB_ACCURATE],
             worst_seen.typical[NIB_FAST], worst_seen.worst[NIB_FAST]);
}

int main(void) {
    const struct CMUnitTest tests[] = {TEST(random_products_keep_their_bounds)};
    return RUN_ON_EVERY_TIER(tests);
}
