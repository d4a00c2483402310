#include "reference.h"

#include "buffers.h"
#include "harness.h"

#include <math.h>
#include <string.h>

static const double TYPICAL_ERROR[] = {[NIB_ACCURATE] = 1e-4, [NIB_FAST] = 1e-2};

// How far rounding may move an activation, as a share of the largest in its row.
static const double ROUNDING[] = {[NIB_ACCURATE] = 1.0 / 30000, [NIB_FAST] = 1.0 / 250};

static bool is_avx512_on_amd(void) {
#ifdef __x86_64__
    return __builtin_cpu_is("amd") && !strcmp(nib_isa(context), "avx512");
#else
    return false;
#endif
}

// With AVX-512, AMD's CPUs take less of a byte's range beside GGUF's narrow formats.
static double rounding_of(const char *format, nib_precision precision) {
    static const double DIVISORS[] = {244, 244, 236, 220}; // from 2 bits to 5
    bool is_narrow = format[0] == 'q' && format[1] <= '5' && is_avx512_on_amd();
    return precision == NIB_FAST && is_narrow ? 1 / DIVISORS[format[1] - '2'] : ROUNDING[precision];
}

// Under an offset even a weight of zero is two terms, each under 1 here, that cancel as f32 does.
static const double CANCELLING = 0x1p-22;

// An activation function far down its tail is zero in f32.
static const double NEGLIGIBLE = 1e-30;

struct value {
    double exact;
    double slack[2]; // by precision: the furthest that rounding could take it
};

static void *new_zeros(int64_t count, int64_t bytes_each) {
    return memset(new_buffer(count * bytes_each, 8), 0, count * bytes_each);
}

// Adds factor * (W x + bias) to y, and returns the sum of the squares of its terms.
static double add_layer(const struct layer *layer, const double *weights, int64_t expert,
                        double factor, const struct value *x, struct value *y) {
    int64_t rows = layer->source.rows, columns = layer->source.columns;
    nib_format format;
    OK(nib_format_describe(context, layer->source.format, &format));
    bool has_offsets = format.zero == NIB_ZERO_OFFSET;
    double squares = 0, largest[2] = {0}, rounding[2];
    for (int p = 0; p < 2; p++) rounding[p] = rounding_of(layer->source.format, (nib_precision)p);
    for (int64_t k = 0; k < columns; k++)
        for (int p = 0; p < 2; p++) largest[p] = fmax(largest[p], fabs(x[k].exact) + x[k].slack[p]);
    for (int64_t n = 0; n < rows; n++) {
        const double *row = weights + (expert * rows + n) * columns;
        double bias = layer->bias.rows ? element(&layer->bias, expert, n) : 0;
        struct value sum = {bias, {0x1p-22 * fabs(bias), 0x1p-22 * fabs(bias)}};
        for (int64_t k = 0; k < columns; k++) {
            double term = x[k].exact * row[k];
            sum.exact += term;
            squares += term * term;
            for (int p = 0; p < 2; p++)
                sum.slack[p] += fabs(row[k]) * (x[k].slack[p] + rounding[p] * largest[p]) +
                                (has_offsets ? CANCELLING * largest[p] : 0);
        }
        y[n].exact += factor * sum.exact;
        for (int p = 0; p < 2; p++) y[n].slack[p] += factor * sum.slack[p];
    }
    return factor * factor * squares;
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static double gated(const nib_moe_options *options, double gate, double up) {
    nib_swiglu swiglu = options->swiglu ? *options->swiglu : (nib_swiglu){1.702F, 7, 1};
    switch (options->activation) {
    case NIB_SILU: return gate * sigmoid(gate) * up;
    case NIB_GELU: return gate / 2 * erfc(-gate / M_SQRT2) * up;
    case NIB_GELU_TANH:
        return gate * sigmoid(2 * sqrt(2 / M_PI) * (gate + 0.044715 * gate * gate * gate)) * up;
    case NIB_CLAMPED_SWIGLU:
        gate = fmin(gate, swiglu.limit);
        up = fmax(fmin(up, swiglu.limit), -swiglu.limit);
        return gate * sigmoid(swiglu.alpha * gate) * (up + swiglu.beta);
    default: return up > 0 ? up * up : 0;
    }
}

// The furthest values lie at the ends of each argument's slack, or in the dip near a gate of -1.
static struct value activate(const nib_moe_options *options, struct value gate, struct value up) {
    struct value result = {gated(options, gate.exact, up.exact), {NEGLIGIBLE, NEGLIGIBLE}};
    for (int p = 0; p < 2; p++) {
        double low = gate.exact - gate.slack[p], high = gate.exact + gate.slack[p];
        const double gates[] = {low, high, fmin(fmax(-1, low), high)};
        for (size_t i = 0; i < 2 * COUNT(gates); i++) {
            double moved = gated(options, gates[i / 2], up.exact + (i % 2 ? 1 : -1) * up.slack[p]);
            result.slack[p] = fmax(result.slack[p], fabs(moved - result.exact));
        }
    }
    return result;
}

// Adds one slot's share of a MoE layer to y. `room` holds the values between the two layers.
static double add_expert(const struct product *product, const double *const weights[2],
                         int64_t expert, double factor, const struct value *x, struct value *room,
                         struct value *y) {
    const nib_moe_options *options = &product->moe_options;
    const struct layer *layers = product->layers;
    int64_t rows = layers[0].source.rows, middle = layers[1].source.columns;
    memset(room, 0, rows * sizeof *room);
    add_layer(&layers[0], weights[0], expert, options->weight_on_input ? factor : 1, x, room);
    for (int64_t i = 0; i < middle; i++)
        room[i] = options->interleaved ? activate(options, room[2 * i], room[2 * i + 1])
                                       : activate(options, room[i], room[rows - middle + i]);
    return add_layer(&layers[1], weights[1], expert, options->weight_on_input ? 1 : factor, room,
                     y);
}

// Negative for a slot to skip.
static int64_t expert_of_slot(const struct product *product, int64_t slot) {
    const nib_moe_options *options = &product->moe_options;
    int64_t id = product->routing.ids[slot];
    if (options->expert_map)
        return id >= 0 && id < options->global_experts ? options->expert_map[id] : -1;
    return id < product->layers[0].source.experts ? id : -1;
}

// Fills y, and the sum of each of its rows' squared terms.
static void compute(const struct product *product, const double *const weights[2], struct value *y,
                    double *squares) {
    const nib_routing *routing = &product->routing;
    int64_t width = product->y.columns;
    struct value *x = new_zeros(product->x.columns + product->layers[0].source.rows, sizeof *x);
    for (int64_t slot = 0; slot < routing->tokens * routing->top_k; slot++) {
        int64_t token = slot / routing->top_k, expert = expert_of_slot(product, slot);
        if (expert < 0) continue;
        for (int64_t k = 0; k < product->x.columns; k++)
            x[k].exact = element(&product->x, product->x.rows == routing->tokens ? token : slot, k);
        if (product->operation == MOE)
            squares[token] += add_expert(product, weights, expert, routing->weights[slot], x,
                                         x + product->x.columns, y + token * width);
        else
            squares[slot] = add_layer(product->layers, weights[0], expert, 1, x, y + slot * width);
    }
}

static void keep_largest(double *share, double error, double allowed) {
    if (error != 0) *share = isnan(error) ? INFINITY : fmax(*share, error / allowed);
}

static void measure_row(const struct product *product, int64_t row, const struct value *expected,
                        double term_squares, struct errors *errors) {
    nib_precision precision = product->precision;
    nib_dtype dtype = product->y.dtype;
    double error_squares = 0, squares = 0;
    for (int64_t n = 0; n < product->y.columns; n++) {
        double found = element(&product->y, row, n), error = fabs(found - expected[n].exact);
        double stored = dtype_precision(dtype) * fabs(found) + (dtype == NIB_F16 ? 0x1p-25 : 0);
        error = error <= stored ? 0 : error - stored; // the bounds leave out the last rounding
        keep_largest(&errors->worst[precision], error, expected[n].slack[precision]);
        error_squares += error * error;
        squares += expected[n].exact * expected[n].exact;
    }
    double bound = TYPICAL_ERROR[precision];
    if (product->operation == MOE) bound *= 3;
    if (product->y.columns < 64) bound *= 3;
    keep_largest(&errors->typical[precision], sqrt(error_squares),
                 bound * sqrt(fmax(squares, term_squares)));
}

struct errors measure_errors(const struct product *product, const double *const weights[2]) {
    const nib_matrix *y = &product->y;
    struct value *expected = new_zeros(y->rows * y->columns, sizeof *expected);
    double *squares = new_zeros(y->rows, sizeof *squares);
    compute(product, weights, expected, squares);
    struct errors errors = {0};
    struct product copy = *product;
    for (copy.precision = NIB_ACCURATE; copy.precision <= NIB_FAST; copy.precision++) {
        for (int64_t i = 0; i < y->rows * y->columns; i++)
            set_element(y, i / y->columns, i % y->columns, NAN);
        OK(run_product(context, &copy));
        for (int64_t row = 0; row < y->rows; row++)
            measure_row(&copy, row, expected + row * y->columns, squares[row], &errors);
    }
    return errors;
}

void assert_product_is_right(const struct product *product, const double *const weights[2]) {
    struct errors errors = measure_errors(product, weights);
    for (int p = 0; p < 2; p++)
        if (errors.typical[p] > 1 || errors.worst[p] > 1)
            fail_msg("%s, precision %d: the errors are %g and %g times their bounds",
                     OPERATION_NAMES[product->operation], p, errors.typical[p], errors.worst[p]);
}
