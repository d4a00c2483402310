// Every element is written and nothing else is touched, wherever the arrays lie.
#include "support/buffers.h"
#include "support/harness.h"
#include "support/reference.h"
#include "support/workload.h"

#include <math.h>
#include <string.h>

// ---- Tails -----------------------------------------------------------------------------------

static const int64_t INPUTS[] = {1, 16, 48, 288, 528, 1040, 37};

struct tail {
    struct variant variant;
    struct shape shape;
    nib_dtype dtype;
};

// ASan is slow, so under it each K takes one placement, which changes from format to format.
#ifdef __SANITIZE_ADDRESS__
enum { PLACEMENTS_EACH = 1 };
#else
enum { PLACEMENTS_EACH = PLACEMENTS };
#endif

// Between them the formats take every N from 1 to 130, and each takes every K and placement.
static void for_each_tail(void (*check)(struct tail)) {
    int64_t turn = 0;
    for (size_t i = 0; variant_at(i).format; i++) {
        for (size_t j = 0; j < COUNT(INPUTS) * PLACEMENTS_EACH; j++, turn++) {
            struct tail tail = {variant_at(i), .dtype = (nib_dtype)random_below(3)};
            tail.shape = (struct shape){.tokens = 1 + random_below(random_below(8) ? 3 : 14),
                                        .outputs = 1 + turn % 130,
                                        .inputs = INPUTS[j % COUNT(INPUTS)],
                                        .experts = 1 + (random_below(4) == 0),
                                        .top_k = 1 + random_below(2)};
            enum placement placement = (i + j) % PLACEMENTS;
            set_case("%s, %ld tokens of dtype %d, [%ld, %ld, %ld], placement %d",
                     tail.variant.format, tail.shape.tokens, tail.dtype, tail.shape.experts,
                     tail.shape.outputs, tail.shape.inputs, placement);
            set_placement(placement);
            check(tail);
            release_all();
        }
    }
}

static void check_dequantize(struct tail tail) {
    struct shape shape = tail.shape;
    nib_quantized source =
        random_quantized(tail.variant, shape.experts, shape.outputs, shape.inputs);
    nib_matrix floats = new_matrix(tail.dtype, shape.experts * shape.outputs, shape.inputs);
    OK(nib_dequantize(context, &source, &floats));
    const double *expected = decode(&source), precision = dtype_precision(tail.dtype);
    for (int64_t i = 0; i < floats.rows * floats.columns; i++) {
        double value = element(&floats, 0, i);
        if (!(fabs(value - expected[i]) <= precision * fabs(expected[i]) + 1e-7))
            fail_msg("element %ld is %g, not %g", i, value, expected[i]);
    }
}

static void check_unpack(struct tail tail) {
    struct shape shape = tail.shape;
    nib_quantized source = random_quantized(tail.variant, 1, shape.outputs, shape.inputs);
    nib_matrix whole = new_matrix(tail.dtype, shape.outputs, shape.inputs);
    OK(nib_dequantize(context, &source, &whole));
    int64_t first = random_below(shape.inputs);
    nib_matrix part = new_matrix(tail.dtype, shape.inputs - first, shape.outputs);
    nib_weight *weight = NULL;
    OK(nib_pack(context, &source, 1, NULL, &weight));
    OK(nib_unpack_transposed(context, weight, first, &part));
    assert_int_equal(nib_unpack_transposed(context, weight, first + 1, &part),
                     NIB_INVALID_ARGUMENT);
    assert_int_equal(nib_unpack_transposed(context, weight, -1, &part), NIB_INVALID_ARGUMENT);
    nib_weight_destroy(weight);
    for (int64_t k = 0; k < part.rows; k++)
        for (int64_t n = 0; n < part.columns; n++)
            assert_true(element(&part, k, n) == element(&whole, n, first + k));
}

static void check_backward(struct tail tail) {
    struct shape shape = tail.shape;
    nib_quantized source =
        random_quantized(tail.variant, shape.experts, shape.outputs, shape.inputs);
    nib_matrix x = random_matrix(tail.dtype, shape.tokens, shape.outputs);
    nib_matrix y = new_matrix(NIB_F32, shape.tokens, shape.inputs);
    nib_precision precision = (nib_precision)random_below(2);
    int64_t expert = shape.experts - 1;
    nib_weight *weight = NULL;
    OK(nib_pack(context, &source, 1, NULL, &weight));
    OK(nib_matmul_backward(context, weight, expert, &x, &y, precision));
    assert_int_equal(nib_matmul_backward(context, weight, expert + 1, &x, &y, precision),
                     NIB_INVALID_ARGUMENT);
    nib_weight_destroy(weight);
    const double *values = decode(&source) + expert * shape.outputs * shape.inputs;
    double share = precision == NIB_FAST ? 2e-2 : tail.dtype == NIB_BF16 ? 4e-3 : 1e-5;
    for (int64_t row = 0; row < y.rows; row++)
        for (int64_t k = 0; k < y.columns; k++) {
            double sum = 0, x_squares = 0, w_squares = 0;
            for (int64_t n = 0; n < x.columns; n++) {
                double a = element(&x, row, n), w = values[n * shape.inputs + k];
                sum += a * w, x_squares += a * a, w_squares += w * w;
            }
            if (!(fabs(element(&y, row, k) - sum) <= share * sqrt(x_squares * w_squares)))
                fail_msg("y[%ld][%ld] is %g, not %g", row, k, element(&y, row, k), sum);
        }
}

static void check_quantize(struct tail tail) {
    struct shape shape = tail.shape;
    tail.variant.act_order = false;
    nib_matrix floats = random_matrix(tail.dtype, shape.experts * shape.outputs, shape.inputs);
    nib_quantized made = new_quantized(tail.variant, shape.experts, shape.outputs, shape.inputs);
    nib_quantize_options options = {.size = sizeof options};
    if (random_below(8) == 0 && made.scales.data) options.rounding = NIB_ROUNDING_SEARCH;
    OK(nib_quantize(context, &floats, &made, &options));

    // Bytes that were not written would differ between planes full of 0xFF and of 0.
    uint64_t bits = digest_quantized(0, &made);
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane plane = nib_quantized_plane(&made, role);
        if (plane.data) memset(plane.data, 0, made.experts * plane.expert_bytes);
    }
    OK(nib_quantize(context, &floats, &made, &options));
    assert_int_equal(digest_quantized(0, &made), bits);

    // The inputs are within 1, where no format's step, or what a search clips, comes to 0.5.
    const double *decoded = decode(&made);
    for (int64_t i = 0; i < floats.rows * floats.columns; i++) {
        if (!(fabs(decoded[i] - element(&floats, 0, i)) < 0.5))
            fail_msg("element %ld became %g from %g", i, decoded[i], element(&floats, 0, i));
    }
}

static void check_product(enum operation operation, struct tail tail) {
    struct product product = new_product(operation, tail.variant, tail.shape, tail.dtype);
    const double *weights[2] = {decode(&product.layers[0].source)};
    if (operation == MOE) weights[1] = decode(&product.layers[1].source);
    assert_product_is_right(&product, weights);
}

static void check_matmul(struct tail tail) {
    check_product(tail.shape.experts == 1 ? MATMUL : MATMUL_EXPERTS, tail);
}

static void check_moe(struct tail tail) {
    if (tail.shape.inputs > 288) tail.shape.outputs = 1 + tail.shape.outputs % 24; // for speed
    check_product(MOE, tail);
}

static void quantize_tails(void **state) { for_each_tail(check_quantize); }
static void unpack_tails(void **state) { for_each_tail(check_unpack); }
static void backward_tails(void **state) { for_each_tail(check_backward); }
static void dequantize_tails(void **state) { for_each_tail(check_dequantize); }
static void matmul_tails(void **state) { for_each_tail(check_matmul); }
static void moe_tails(void **state) { for_each_tail(check_moe); }

static void tails_of_many_rows(void **state) {
    static const int64_t TOKENS[] = {31, 97, 131, 601};
    for (size_t i = 0; variant_at(i).format; i++) {
        struct shape shape = {TOKENS[i % COUNT(TOKENS)], .outputs = 35, .inputs = 37, 3, 2};
        set_case("%s, %ld tokens", variant_at(i).format, shape.tokens);
        set_placement(i % PLACEMENTS);
        for (enum operation operation = MATMUL; operation < OPERATIONS; operation++)
            check_product(operation, (struct tail){variant_at(i), shape, random_below(3)});
        release_all();
    }
}

static void no_tokens_need_no_arrays(void **state) {
    struct shape shape = {.tokens = 0, .outputs = 8, .inputs = 32, .experts = 2, .top_k = 2};
    for (enum operation operation = MATMUL; operation < OPERATIONS; operation++) {
        struct product product = new_product(operation, variant_at(0), shape, NIB_F32);
        product.x.data = product.y.data = NULL;
        product.routing = (nib_routing){.top_k = 2};
        OK(run_product(context, &product));
    }
    OK(nib_route(context, &(nib_matrix){.columns = 8}, &(nib_routing){.top_k = 2}, NULL));
}

// ---- Offsets past 2^32 -----------------------------------------------------------------------

// A stride that puts the last of `count` items past 2^32 elements of any type.
static int64_t far_stride(int64_t count) { return (1LL << 32) / (count > 1 ? count - 1 : 1) + 64; }

static void copy_rows(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                      int64_t rows, int64_t bytes) {
    for (int64_t row = 0; row < rows; row++)
        memcpy(to + row * to_stride, from + row * from_stride, bytes);
}

static nib_matrix spread_matrix(nib_matrix compact) {
    int64_t size = dtype_bytes(compact.dtype), row_bytes = compact.columns * size;
    nib_matrix far = compact;
    far.stride = far_stride(compact.rows);
    far.data = new_sparse_buffer(far.rows * far.stride * size);
    copy_rows(far.data, far.stride * size, compact.data, row_bytes, far.rows, row_bytes);
    return far;
}

static void assert_same_rows(nib_matrix far, nib_matrix compact) {
    for (int64_t row = 0; row < far.rows; row++)
        for (int64_t column = 0; column < far.columns; column++)
            assert_true(element(&far, row, column) == element(&compact, row, column));
}

static nib_plane spread_plane(nib_plane compact, int64_t experts) {
    if (!compact.data) return compact;
    int64_t rows = compact.expert_bytes / compact.row_bytes;
    nib_plane far = {.row_bytes = far_stride(rows), .expert_bytes = rows * far_stride(rows)};
    far.data = new_sparse_buffer(experts * far.expert_bytes);
    copy_rows(far.data, far.row_bytes, compact.data, compact.row_bytes, experts * rows,
              compact.row_bytes);
    return far;
}

static nib_quantized spread_quantized(nib_quantized compact) {
    nib_quantized far = compact;
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++)
        if (role != NIB_PLANE_GLOBAL_SCALE)
            nib_quantized_set_plane(&far, role,
                                    spread_plane(nib_quantized_plane(&compact, role), far.experts));
    if (compact.g_idx) {
        nib_matrix g_idx = {(void *)compact.g_idx, NIB_F32, far.experts, far.columns, 0};
        g_idx = spread_matrix(g_idx);
        far.g_idx = g_idx.data;
        far.g_idx_stride = g_idx.stride;
    }
    return far;
}

static void check_far_product(const struct product *compact) {
    struct product far = *compact;
    far.x = spread_matrix(far.x);
    far.y = spread_matrix(far.y);
    for (int i = 0; i < (far.operation == MOE ? 2 : 1); i++) {
        nib_quantized source = spread_quantized(far.layers[i].source);
        far.layers[i].weight = pack(&source);
        far.layers[i].bias = spread_matrix(far.layers[i].bias);
    }
    OK(run_product(context, &far));
    OK(run_product(context, compact));
    assert_same_rows(far.y, compact->y);
}

static void large_offsets_equal_the_compact_call(void **state) {
    struct shape shape = {.tokens = 5, .outputs = 9, .inputs = 150, .experts = 2, .top_k = 2};
    for (size_t i = 0; variant_at(i).format; i++) {
        set_case("%s", variant_at(i).format);
        struct workload compact = new_workload(variant_at(i), shape), far = compact;
        for (int operation = 0; operation < OPERATIONS; operation++)
            check_far_product(&compact.products[operation]);

        nib_quantized source = spread_quantized(far.products[MATMUL_EXPERTS].layers[0].source);
        far.decoded = spread_matrix(far.decoded);
        OK(nib_dequantize(context, &source, &far.decoded));
        OK(run_step(context, &compact, DEQUANTIZE));
        assert_same_rows(far.decoded, compact.decoded);

        far.floats = spread_matrix(far.floats);
        far.quantized = spread_quantized(far.quantized);
        OK(run_step(context, &far, QUANTIZE));
        OK(run_step(context, &compact, QUANTIZE));
        assert_memory_equal(decode(&far.quantized), decode(&compact.quantized),
                            far.floats.rows * far.floats.columns * sizeof(double));

        far = with_own_outputs(&compact);
        far.logits = spread_matrix(far.logits);
        OK(run_step(context, &far, ROUTE));
        OK(run_step(context, &compact, ROUTE));
        assert_memory_equal(far.routing.ids, compact.routing.ids,
                            far.routing.tokens * far.routing.top_k * sizeof(int32_t));
        release_all();
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(quantize_tails),
        TEST(dequantize_tails),
        TEST(unpack_tails),
        TEST(backward_tails),
        TEST(matmul_tails),
        TEST(moe_tails),
        TEST(tails_of_many_rows),
        TEST(no_tokens_need_no_arrays),
        TEST(large_offsets_equal_the_compact_call),
    };
    return RUN_ON_EVERY_TIER(tests);
}
