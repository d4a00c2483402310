// Marlin layers: whose memory they take, and what is refused. The Python tests check their bytes.
#include "grids.h"
#include "support/heap.h"

#define MEMORY(kind) (&(nib_marlin_options){sizeof(nib_marlin_options), kind, NIB_F16})

static const struct variant VARIANTS[] = {
    {"mxfp4"},
    {"nvfp4"},
    {"fp8-tensor", NIB_F16},
    {"fp8-block", NIB_F16},
    {"int8-channel", NIB_F16},
    {"uint4-g32", NIB_F16},
    {"uint8-g64", NIB_F16, true},
    {"int4-g128", NIB_F16, true},
};

// Ragged where the variant allows.
static void random_layer(struct variant variant, size_t count, nib_linear plain[2]) {
    int64_t experts = count == 1 ? 1 : 3, inner = variant.act_order ? 128 : 70;
    int64_t rows[] = {count == 1 ? 131 : 2 * inner, 128};
    int64_t columns[] = {count == 1 && !variant.act_order ? 171 : 128, inner};
    for (size_t i = 0; i < count; i++) {
        nib_matrix weights = random_matrix(NIB_F32, experts * rows[i], columns[i]);
        plain[i] = (nib_linear){random_quantized(variant, experts, rows[i], columns[i]),
                                random_matrix(NIB_F16, experts, rows[i])};
        if (!variant.act_order) OK(nib_quantize(context, &weights, &plain[i].weight, NULL));
    }
}

static void assert_same_linear(const nib_linear *got, const nib_linear *wanted) {
    const nib_quantized *weight = &wanted->weight;
    nib_matrix a = new_matrix(NIB_F32, weight->experts * weight->rows, weight->columns);
    nib_matrix b = new_matrix(NIB_F32, a.rows, a.columns);
    OK(nib_dequantize(context, &got->weight, &a));
    OK(nib_dequantize(context, weight, &b));
    assert_memory_equal(a.data, b.data, (size_t)matrix_bytes(&a));
    assert_memory_equal(got->bias.data, wanted->bias.data, (size_t)matrix_bytes(&wanted->bias));
}

enum { ARRAYS = 7 };

static nib_grid *array_of(nib_marlin_linear *marlin, int i) {
    return (nib_grid *[]){&marlin->codes,        &marlin->scales, &marlin->zeros, &marlin->bias,
                          &marlin->global_scale, &marlin->g_idx,  &marlin->perm}[i];
}

static void prepare_in_buffers(const nib_linear *plain, size_t count, nib_marlin_linear *marlin) {
    OK(nib_marlin_prepare(context, plain, count, marlin, MEMORY(NIB_MARLIN_SHAPES_ONLY)));
    for (size_t i = 0; i < count; i++)
        for (int j = 0; j < ARRAYS; j++) {
            nib_grid *grid = array_of(&marlin[i], j);
            if (grid->rows) *grid = with_buffer(*grid, j < 4 ? 1 : 4);
        }
    OK(nib_marlin_prepare(context, plain, count, marlin, MEMORY(NIB_MARLIN_FILL)));
}

static void check_both_memories(struct variant variant, size_t count) {
    set_case("%s, %zu linears", variant.format, count);
    nib_linear plain[2], imported[2], filled[2];
    nib_marlin_linear allocated[2], given[2];
    random_layer(variant, count, plain);
    OK(nib_marlin_prepare(context, plain, count, allocated, MEMORY(NIB_MARLIN_ALLOCATE)));
    prepare_in_buffers(plain, count, given);
    OK(nib_marlin_import(context, given, count, imported, NULL));
    for (size_t i = 0; i < count; i++) {
        const nib_quantized *weight = &plain[i].weight;
        filled[i] =
            (nib_linear){new_quantized(variant, weight->experts, weight->rows, weight->columns),
                         new_matrix(NIB_F16, weight->experts, weight->rows)};
        filled[i].weight.g_idx = new_buffer(weight->experts * weight->columns * 4, 4);
    }
    OK(nib_marlin_import(context, given, count, filled, MEMORY(NIB_MARLIN_FILL)));
    for (size_t i = 0; i < count; i++) {
        for (int j = 0; j < ARRAYS; j++)
            assert_memory_equal(array_of(&given[i], j)->data, array_of(&allocated[i], j)->data,
                                (size_t)bytes_of(array_of(&given[i], j)));
        assert_same_linear(&imported[i], &plain[i]);
        assert_same_linear(&filled[i], &plain[i]);
        nib_marlin_release(context, &allocated[i]);
        nib_quantized_release(context, &imported[i].weight);
    }
}

static void the_callers_memory_and_the_librarys_agree(void **state) {
    struct heap *heap = use_heap(3);
    heap->fill = 0xA5;
    for (size_t i = 0; i < 2 * COUNT(VARIANTS); i++) {
        set_placement((enum placement)(i % PLACEMENTS));
        check_both_memories(VARIANTS[i / 2], 1 + i % 2);
        assert_int_equal(heap->live, 2); // the context and its scratch
        release_all();
    }
}

static void running_out_of_memory_leaks_nothing(void **state) {
    struct heap *heap = use_heap(1);
    nib_linear plain[2], imported[2];
    nib_marlin_linear marlin[2], unused[2];
    random_layer(VARIANTS[7], 2, plain);
    prepare_in_buffers(plain, 2, marlin);
    for (int failing = 1; failing <= 2; failing++) {
        heap->failing_call = heap->calls + failing;
        REFUSED(NIB_OUT_OF_MEMORY, nib_marlin_prepare(context, plain, 2, unused, NULL), "allocate");
        heap->failing_call = heap->calls + failing;
        REFUSED(NIB_OUT_OF_MEMORY, nib_marlin_import(context, marlin, 2, imported, NULL),
                "allocate");
        assert_int_equal(heap->live, 2);
    }
}

#define PREPARE(count) nib_marlin_prepare(context, plain, count, marlin, MEMORY(NIB_MARLIN_FILL))
#define IMPORT(count) nib_marlin_import(context, marlin, count, plain, MEMORY(NIB_MARLIN_FILL))

static void what_marlin_cannot_hold(void **state) {
    nib_linear plain[2];
    nib_marlin_linear marlin[2];
    static const char *const FORMATS[] = {"bf16", "uint4-g64-offset", "int4-g16"};
    for (size_t i = 0; i < COUNT(FORMATS); i++) {
        random_layer((struct variant){FORMATS[i], NIB_F16}, 1, plain);
        REFUSED(NIB_UNSUPPORTED, PREPARE(1), FORMATS[i]);
    }
    random_layer((struct variant){"int4-g32", NIB_F32}, 2, plain);
    prepare_in_buffers(plain, 2, marlin);
    memset(marlin[0].codes.data, 0, 64); // so that preparing gate_up again would show
    UNSUPPORTED_WITH(((float *)plain[1].weight.scales.data)[40], 7e4f, PREPARE(2), "70000");
    plain[1].bias = random_matrix(NIB_F32, 3, 128);
    UNSUPPORTED_WITH(((float *)plain[1].bias.data)[383], -1e5f, PREPARE(2), "bias");
    plain[0].weight.columns = plain[1].weight.rows = plain[1].bias.columns = 96;
    REFUSED(NIB_UNSUPPORTED, PREPARE(2), "96");

    random_layer((struct variant){"int8-g32", NIB_F16}, 1, plain);
    UNSUPPORTED_WITH(plain[0].weight.column_origin, 16, PREPARE(1), "column_origin");
    random_layer(VARIANTS[7], 1, plain);
    UNSUPPORTED_WITH(plain[0].weight.columns, 100, PREPARE(1), "act-order");
    random_layer(VARIANTS[1], 1, plain);
    prepare_in_buffers(plain, 1, marlin);
    UNSUPPORTED_WITH(plain[0].weight.global_scale[0], 1e37f, PREPARE(1), "1e+37");
    UNSUPPORTED_WITH(((uint8_t *)plain[0].weight.scales.data)[9], 0x7F, PREPARE(1), "0x7F");
    INVALID_WITH(((uint8_t *)marlin[0].scales.data)[9], 100, IMPORT(1), "100");
}

static void bad_layers(void **state) {
    nib_linear plain[2];
    nib_marlin_linear marlin[2];
    random_layer(VARIANTS[6], 2, plain);
    prepare_in_buffers(plain, 2, marlin);
    INVALID(PREPARE(3), "3");
    INVALID(PREPARE(1), "experts");
    INVALID(nib_marlin_prepare(context, NULL, 2, marlin, NULL), "plain");
    INVALID(nib_marlin_import(context, NULL, 2, plain, NULL), "marlin");
    INVALID(nib_marlin_prepare(context, plain, 2, marlin, MEMORY((nib_marlin_memory)7)), "7");
    INVALID_WITH(plain[1].weight.columns, 100, PREPARE(2), "100");
    INVALID_WITH(plain[0].bias.columns, 5, PREPARE(2), "bias");
    INVALID_WITH(marlin[1].scales.rows, 9, PREPARE(2), "marlin.scales");
    INVALID_WITH(marlin[1].zeros.data, NULL, PREPARE(2), "marlin.zeros");
    INVALID_WITH(marlin[1].codes.data, marlin[0].codes.data, PREPARE(2), "overlaps");

    INVALID_WITH(marlin[0].dtype, NIB_F32, IMPORT(2), "dtype");
    INVALID_WITH(marlin[0].format, "uint8-g65", IMPORT(2), "uint8-g65");
    INVALID_WITH(marlin[1].format, "int8-g64", IMPORT(2), "marlin.zeros");
    INVALID_WITH(marlin[1].codes.rows, 4, IMPORT(2), "no padding");
    INVALID_WITH(marlin[1].perm.data, NULL, IMPORT(2), "marlin.perm");
    INVALID_WITH(((int32_t *)marlin[1].perm.data)[300], 128, IMPORT(2), "128");
    INVALID_WITH(((int32_t *)marlin[1].g_idx.data)[300], -1, IMPORT(2), "-1");
    INVALID_WITH(plain[1].weight.g_idx, NULL, IMPORT(2), "g_idx");
    INVALID_WITH(plain[1].bias.dtype, NIB_F32, IMPORT(2), "bias");
    INVALID_WITH(plain[1].weight.codes.data, marlin[0].codes.data, IMPORT(2), "overlaps");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_callers_memory_and_the_librarys_agree),
        REFUSAL_TEST(running_out_of_memory_leaks_nothing),
        REFUSAL_TEST(what_marlin_cannot_hold),
        REFUSAL_TEST(bad_layers),
    };
    return RUN_ON_EVERY_TIER(tests);
}
