// Runs seeded cases on every tier that this machine has, and compares each with the portable one.
// It needs only the core library, so that it also runs under emulators. The digest that it prints
// covers every result that is promised to have the same bits on any machine.
//
//     compare_tiers [CASES [SEED]]
#include "cases.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TIERS = 8, DEFAULT_CASES = 640, UNWRITTEN = 0xFF };

static nib_context *tiers[MOST_TIERS];
static size_t tier_count;
static uint64_t digest;

static void require(bool passed, const struct test_case *test, nib_context *tier,
                    const char *what) {
    if (passed) return;
    (void)fprintf(stderr,
                  "%s, case %" PRId64 " (%s, %" PRId64 " x %" PRId64 ", %" PRId64 " rows): %s\n",
                  nib_isa(tier), test->number, test->weight.format, test->weight.rows,
                  test->weight.columns, test->x.rows, what);
    exit(EXIT_FAILURE);
}

#define MUST(test, tier, call) require((call) == NIB_OK, test, tier, nib_last_error(tier))

// Fills `result`, which has room for `bytes`.
typedef void operation(const struct test_case *test, nib_context *tier, void *result);

static void require_same_bytes(const struct test_case *test, operation *run, size_t bytes,
                               const char *what) {
    uint8_t *portable = take_bytes(bytes), *other = take_bytes(bytes);
    for (size_t i = 0; i < tier_count; i++) {
        uint8_t *result = memset(i ? other : portable, UNWRITTEN, bytes);
        run(test, tiers[i], result);
        size_t at = 0;
        while (at < bytes && portable[at] == result[at]) at++;
        if (at < bytes)
            (void)fprintf(stderr, "byte %zu is %02x, not %02x\n", at, result[at], portable[at]);
        require(at == bytes, test, tiers[i], what);
    }
    for (size_t i = 0; i < bytes; i++) digest = (digest ^ portable[i]) * 0x100000001B3;
}

static nib_weight *pack(const struct test_case *test, nib_context *tier, const nib_quantized *q) {
    nib_weight *weight = NULL;
    MUST(test, tier, nib_pack(tier, q, 1, NULL, &weight));
    return weight;
}

static void multiply(const struct test_case *test, nib_context *tier, nib_matrix x,
                     nib_precision precision, nib_dtype dtype, void *result) {
    nib_weight *weight = pack(test, tier, &test->weight);
    nib_matrix y = {result, dtype, x.rows, test->weight.rows, 0};
    nib_matmul_options options = {sizeof options, precision, &test->bias};
    MUST(test, tier, nib_matmul(tier, weight, &x, &y, &options));
    nib_weight_destroy(weight);
}

static void multiply_accurately(const struct test_case *test, nib_context *tier, void *result) {
    multiply(test, tier, test->x, NIB_ACCURATE, test->x.dtype, result);
}

static void dequantize(const struct test_case *test, nib_context *tier, void *result) {
    nib_matrix weights = {result, test->x.dtype, test->weight.rows, test->weight.columns, 0};
    MUST(test, tier, nib_dequantize(tier, &test->weight, &weights));
}

// No format takes more than three floats for a weight, or pads a plane by more than a cache line.
static size_t room_for_planes(const struct test_case *test) {
    return 3 * (size_t)(test->x.rows * test->x.columns) * sizeof(float) +
           (size_t)NIB_PLANE_ROLES * 64;
}

// The case's activations serve as weights. Whether they are refused counts as part of the result.
static void quantize(const struct test_case *test, nib_context *tier, void *result) {
    nib_quantized target = {test->weight.format, test->x.rows, test->x.columns,
                            .scale_dtype = test->weight.scale_dtype};
    size_t bytes = room_for_planes(test);
    MUST(test, tier, nib_quantized_place(tier, &target, result, bytes));
    nib_quantize_options options = {.size = sizeof options, .rounding = test->rounding};
    nib_status status = nib_quantize(tier, &test->x, &target, &options);
    if (status != NIB_OK) memset(result, UNWRITTEN, bytes);
    require(status == NIB_OK || test->extreme, test, tier, nib_last_error(tier));
}

// The first columns of x serve as the router's logits.
static void mix_experts(const struct test_case *test, nib_context *tier, void *result) {
    size_t slots = (size_t)test->x.rows * TOP_K;
    nib_routing routing = {take_bytes(slots * sizeof(int32_t)), take_bytes(slots * sizeof(float)),
                           test->x.rows, TOP_K};
    nib_matrix logits = {test->x.data, test->x.dtype, test->x.rows, EXPERTS, test->x.columns};
    nib_route_options scoring = {.size = sizeof scoring, .scoring = test->scoring};
    MUST(test, tier, nib_route(tier, &logits, &routing, &scoring));

    nib_weight *gate_up = pack(test, tier, &test->gate_up), *down = pack(test, tier, &test->down);
    nib_matrix y = {result, test->x.dtype, test->x.rows, test->x.columns, 0};
    MUST(test, tier, nib_moe(tier, gate_up, down, &test->x, &routing, &y, &test->moe));
    nib_weight_destroy(gate_up);
    nib_weight_destroy(down);
}

// `fast` has no bits to compare across tiers, but it must agree with `accurate` within `bound`, and
// with itself in a smaller batch.
static void check_fast(const struct test_case *test, nib_matrix x, double bound) {
    int64_t outputs = test->weight.rows;
    size_t row_bytes = (size_t)outputs * sizeof(float), bytes = (size_t)x.rows * row_bytes;
    float *accurate = take_bytes(bytes), *fast = take_bytes(bytes), *fewer = take_bytes(bytes);
    float *weights = take_bytes(row_bytes * (size_t)x.columns);
    nib_context *best = tiers[tier_count - 1];
    multiply(test, best, x, NIB_ACCURATE, NIB_F32, accurate);
    MUST(test, best,
         nib_dequantize(best, &test->weight,
                        &(nib_matrix){weights, NIB_F32, outputs, x.columns, 0}));

    nib_matrix first_rows = x;
    first_rows.rows = 1 + random_below(x.rows < 4 ? x.rows : 4);
    for (size_t i = 0; i < tier_count; i++) {
        multiply(test, tiers[i], x, NIB_FAST, NIB_F32, fast);
        multiply(test, tiers[i], first_rows, NIB_FAST, NIB_F32, fewer);
        require(memcmp(fast, fewer, (size_t)first_rows.rows * row_bytes) == 0, test, tiers[i],
                "fast depends on the batch");
        for (int64_t n = 0; n < outputs; n++) {
            float total = 1; // no activation or bias is larger
            for (int64_t k = 0; k < x.columns; k++) total += fabsf(weights[n * x.columns + k]);
            for (int64_t at = n; at < x.rows * outputs; at += outputs)
                require(fabsf(fast[at] - accurate[at]) <= bound * total, test, tiers[i],
                        "fast is too far from accurate");
        }
    }
}

static void check(const struct test_case *test) {
    size_t rows = (size_t)test->x.rows, inputs = (size_t)test->x.columns;
    size_t outputs = (size_t)test->weight.rows, entry = sizeof(float);
    require_same_bytes(test, multiply_accurately, rows * outputs * entry, "the product differs");
    require_same_bytes(test, dequantize, outputs * inputs * entry, "dequantizing differs");
    require_same_bytes(test, quantize, room_for_planes(test), "quantizing differs");
    if (test->gate_up.format)
        require_same_bytes(test, mix_experts, rows * inputs * entry, "the MoE layer differs");
    if (test->extreme) return;
    check_fast(test, test->signs, 2e-5); // which 8 bits hold exactly, so only floats round
    check_fast(test, test->x, test->weight.format[0] == 'q' ? 1.0 / 220 : 1.0 / 250);
}

int main(int count, char **arguments) {
    int64_t cases = count > 1 ? strtoll(arguments[1], NULL, 10) : DEFAULT_CASES;
    int64_t seed = count > 2 ? strtoll(arguments[2], NULL, 10) : 0;
    printf("tiers:");
    for (const char *isa; (isa = nib_isa_at(tier_count)); tier_count++) {
        nib_context_options options = {.size = sizeof options, .threads = 1, .isa = isa};
        if (nib_context_create(&options, &tiers[tier_count]) != NIB_OK) return EXIT_FAILURE;
        printf(" %s", isa);
    }
    for (int64_t number = seed; number < seed + cases; number++) {
        struct test_case test = new_case(tiers[0], number);
        check(&test);
        release_case();
    }
    printf("\ndigest: %016" PRIx64 "\n", digest);
    for (size_t i = 0; i < tier_count; i++) nib_context_destroy(tiers[i]);
    return EXIT_SUCCESS;
}
