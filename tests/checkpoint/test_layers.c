#include "models.h"
#include "support/heap.h"
#include "support/refusal.h"

#include <stdio.h>
#include <string.h>

static const char GPTQ[] = "{'quantization_config': {'quant_method': 'gptq', 'bits': 4, "
                           "'group_size': 32, 'sym': false, 'checkpoint_format': 'gptq_v2'}}";
static const char STACK[] = "mlp.experts.up_proj";

enum { EXPERTS = 3, ROWS = 40, COLUMNS = 208 };

// Saves each expert as a layer of its own.
static const nib_layer *open_stack(const nib_quantized *stack, const char *convention,
                                   const char *config) {
    for (int64_t expert = 0; expert < stack->experts; expert++) {
        char name[64];
        (void)snprintf(name, sizeof name, "mlp.experts.%d.up_proj", (int)expert);
        nib_quantized one = expert_of(*stack, expert);
        add_layer(name, convention, &one);
    }
    return nib_checkpoint_layer(open_model(config), STACK);
}

// The same bits from every expert mean the same weight.
static void assert_same_products(const nib_weight *found, const nib_weight *expected) {
    nib_weight_info info = nib_weight_describe(expected);
    assert_string_equal(nib_weight_describe(found).format, info.format);
    int32_t ids[] = {0, 1, 2};
    nib_routing routing = {ids, NULL, 1, info.experts};
    nib_matrix x = random_matrix(NIB_F32, 1, info.columns);
    nib_matrix a = new_matrix(NIB_F32, info.experts, info.rows),
               b = new_matrix(NIB_F32, info.experts, info.rows);
    OK(nib_matmul_experts(context, found, &x, &routing, &a, NULL));
    OK(nib_matmul_experts(context, expected, &x, &routing, &b, NULL));
    assert_memory_equal(a.data, b.data, (size_t)matrix_bytes(&a));
}

static nib_quantized shard_of(const nib_quantized *whole, nib_part part) {
    nib_quantized some = expert_of(*whole, part.experts.begin), shard;
    some.experts = part.experts.end - part.experts.begin;
    OK(nib_shard(context, &some, part.rows, part.columns, &shard));
    return shard;
}

static void assert_packs_as(const nib_layer *layer, nib_layers_options options,
                            const nib_quantized *whole, nib_part part) {
    nib_quantized shard = shard_of(whole, part);
    nib_weight *found = NULL, *expected = NULL;
    options.size = sizeof options;
    options.parts = &part;
    OK(nib_layers_pack(context, &layer, 1, &options, &found));
    OK(nib_pack(context, &shard, 1, NULL, &expected));
    assert_same_products(keep(found), keep(expected));
}

static void assert_reads_and_packs(const nib_layer *layer, const nib_quantized *whole) {
    const double *decoded = decode(whole);
    for (int i = 0; i < 6; i++) {
        nib_part part = i ? random_part(whole) : whole_part(whole);
        size_t bytes = 0;
        nib_quantized found;
        OK(nib_layer_read_size(context, layer, &part, &bytes));
        OK(nib_layer_read(context, layer, &part, bytes ? new_buffer((int64_t)bytes, 1) : NULL,
                          bytes, &found));
        assert_holds(&found, whole, decoded, part, 0);
        // With one expert in plain order, act-order's segments are not the plain ones.
        if (!whole->g_idx || found.g_idx)
            assert_packs_as(layer, (nib_layers_options){0}, whole, part);
        nib_layer_release(layer);
    }
}

static void experts_stored_one_each_are_a_stack(void **state) {
    nib_quantized stack =
        random_quantized((struct variant){"uint4-g32", NIB_F16}, EXPERTS, ROWS, COLUMNS);
    const nib_layer *layer = open_stack(&stack, "gptq-v2", GPTQ);
    assert_int_equal(layer->experts, EXPERTS);
    assert_string_equal(layer->members[2]->name, "mlp.experts.2.up_proj");
    assert_ptr_equal(layer->members[2]->stack, layer);
    assert_reads_and_packs(layer, &stack);

    stack = random_quantized((struct variant){"fp8-block", NIB_F32}, EXPERTS, 300, COLUMNS);
    assert_reads_and_packs(
        open_stack(
            &stack, "fp8",
            "{'quantization_config': {'quant_method': 'fp8', 'weight_block_size': [128, 128]}}"),
        &stack);
}

static void only_some_experts_may_be_reordered(void **state) {
    nib_quantized stack =
        random_quantized((struct variant){"uint4-g32", NIB_F16, true}, EXPERTS, ROWS, COLUMNS);
    assert_true(stack.g_idx_stride);
    for (int32_t k = 0; k < COLUMNS; k++) ((int32_t *)stack.g_idx)[k] = k / 32;
    assert_reads_and_packs(open_stack(&stack, "gptq-v2", GPTQ), &stack);
}

static void layers_are_packed_one_after_another(void **state) {
    struct variant variant = {"uint4-g32", NIB_F16};
    nib_quantized both[] = {random_quantized(variant, 1, 24, 64),
                            random_quantized(variant, 1, 9, 64)};
    add_layer("q", "gptq-v2", &both[0]);
    add_layer("k", "gptq-v2", &both[1]);
    nib_checkpoint *checkpoint = open_model(GPTQ);
    const nib_layer *layers[] = {nib_checkpoint_layer(checkpoint, "q"),
                                 nib_checkpoint_layer(checkpoint, "k")};
    nib_weight *found = NULL, *expected = NULL;
    OK(nib_layers_pack(context, layers, 2, NULL, &found));
    OK(nib_pack(context, both, 2, NULL, &expected));
    assert_same_products(keep(found), keep(expected));
}

// The integers of f32 weights get scales that f16 holds.
static nib_quantized quantize_whole(const char *format, const nib_matrix *floats, int64_t experts) {
    bool narrows = strstr(format, "int") && floats->dtype == NIB_F32;
    bool has_float_scales = strstr(format, "int") || strstr(format, "fp8-");
    nib_dtype scale_dtype = narrows ? NIB_F16 : has_float_scales ? floats->dtype : NIB_F32;
    nib_quantized whole = new_quantized((struct variant){format, scale_dtype}, experts,
                                        floats->rows / experts, floats->columns);
    nib_quantize_options options = {sizeof options, .rounding = NIB_ROUNDING_SEARCH};
    OK(nib_quantize(context, floats, &whole, &options));
    return whole;
}

static nib_matrix transposed(const nib_matrix *floats, int64_t experts) {
    int64_t rows = floats->rows / experts, bytes = dtype_bytes(floats->dtype);
    nib_matrix result = new_matrix(floats->dtype, experts * floats->columns, rows);
    for (int64_t n = 0; n < floats->rows; n++)
        for (int64_t k = 0; k < floats->columns; k++)
            memcpy((char *)result.data +
                       ((n / rows * floats->columns + k) * rows + n % rows) * bytes,
                   (char *)floats->data + (n * floats->columns + k) * bytes, (size_t)bytes);
    return result;
}

static void parts_of_floats_quantize_as_the_whole_would(void **state) {
    static const char *const FORMATS[] = {"nvfp4",        "fp8-tensor", "fp8-block", "uint4-g32",
                                          "int8-channel", "bf16",       "q4_k"};
    for (size_t i = 0; i < COUNT(FORMATS); i++) {
        set_case("%s", FORMATS[i]);
        nib_matrix floats = random_matrix(i % 3, 2 * 150, COLUMNS),
                   flipped = transposed(&floats, 2);
        add_floats("plain", &floats, 2);
        add_floats("flipped", &flipped, 2);
        nib_checkpoint *checkpoint = open_model("{}");
        nib_quantized whole = quantize_whole(FORMATS[i], &floats, 2);
        for (int j = 0; j < 4; j++)
            assert_packs_as(
                nib_checkpoint_layer(checkpoint, j % 2 ? "flipped" : "plain"),
                (nib_layers_options){.format = FORMATS[i],
                                     .axes = j % 2 ? NIB_AXES_TRANSPOSED : NIB_AXES_UNKNOWN},
                &whole, random_part(&whole));
        release_all();
    }
}

static void a_fused_set_shares_its_global_scale(void **state) {
    enum { STACKED = 3, INNER = 40 };
    nib_matrix gate = random_matrix(NIB_F32, STACKED * INNER, COLUMNS),
               up = random_matrix(NIB_F32, STACKED * INNER, COLUMNS);
    float largest[STACKED] = {100, 300, 200};
    for (int expert = 0; expert < STACKED; expert++)
        ((float *)(expert ? gate : up).data)[(expert * INNER + 7) * COLUMNS] = -largest[expert];
    add_floats("mlp.switch_mlp.gate_proj.weight", &gate, STACKED);
    add_floats("mlp.switch_mlp.up_proj.weight", &up, STACKED);
    const nib_layer *layer = nib_checkpoint_layer_at(open_model("{}"), 1);
    assert_int_equal(layer->role, NIB_LAYER_EXPERT);
    assert_int_equal(layer->fused_count, 2);
    assert_ptr_equal(layer->fused[1], layer);

    struct variant nvfp4 = {"nvfp4", NIB_F32};
    nib_quantized whole = new_quantized(nvfp4, STACKED, INNER, COLUMNS);
    nib_quantize_options options = {sizeof options, NIB_ROUNDING_SEARCH, .largest = largest};
    OK(nib_quantize(context, &up, &whole, &options));
    assert_packs_as(layer, (nib_layers_options){.format = "nvfp4"}, &whole, random_part(&whole));

    nib_quantized last = new_quantized(nvfp4, 2, INNER, COLUMNS);
    nib_weight *packed = NULL;
    nib_part part = {{1, STACKED}, {0, INNER}, {0, COLUMNS}};
    nib_quantized expected = shard_of(&whole, part);
    OK(nib_layer_quantize(context, layer, 1, &last, NULL));
    OK(nib_pack(context, &last, 1, NULL, &packed));
    const nib_weight *found = keep(packed);
    OK(nib_pack(context, &expected, 1, NULL, &packed));
    assert_same_products(found, keep(packed));
    INVALID(nib_layer_quantize(context, layer, 2, &last, NULL), "experts 2 to 4");
}

// In the caller's memory, at an odd address and with no byte to spare.
static void each_order_of_inputs_gives_its_own_outputs(void **state) {
    nib_quantized parts[4];
    int64_t rows = 0;
    for (size_t i = 0; i < COUNT(parts); rows += parts[i++].rows)
        parts[i] = random_quantized((struct variant){"uint4-g32", NIB_F16, i != 1}, 1,
                                    1 + random_below(70), COLUMNS);
    parts[3].g_idx = parts[2].g_idx;
    nib_pack_options options = {.size = sizeof options};
    OK(nib_packed_size(context, parts, COUNT(parts), &options.memory_bytes));
    options.memory =
        (char *)new_matrix(NIB_BF16, 1, (int64_t)options.memory_bytes / 2 + 1).data + 1;
    nib_weight *fused = NULL, *alone = NULL;
    OK(nib_pack(context, parts, COUNT(parts), &options, &fused));
    nib_matrix x = random_matrix(NIB_F32, 9, COLUMNS), y = new_matrix(NIB_F32, 9, rows);
    OK(nib_matmul(context, fused, &x, &y, NULL));
    nib_weight_destroy(fused);
    for (int64_t i = 0, first = 0; i < (int64_t)COUNT(parts); first += parts[i++].rows) {
        nib_matrix own = new_matrix(NIB_F32, 9, parts[i].rows);
        OK(nib_pack(context, &parts[i], 1, NULL, &alone));
        OK(nib_matmul(context, keep(alone), &x, &own, NULL));
        for (int64_t m = 0; m < own.rows; m++)
            for (int64_t n = 0; n < own.columns; n++)
                assert_true(element(&y, m, first + n) == element(&own, m, n));
    }
}

static void a_large_layer_takes_several_bands(void **state) {
    nib_matrix floats = random_matrix(NIB_F32, 1200, 1024),
               expanded = new_matrix(NIB_F32, 1200, 1024);
    add_floats("large.weight", &floats, 0);
    const nib_layer *layer = nib_checkpoint_layer(open_model("{}"), "large");
    nib_quantized whole = quantize_whole("nvfp4", &floats, 1);
    assert_packs_as(layer, (nib_layers_options){.format = "nvfp4"}, &whole, whole_part(&whole));
    OK(nib_layer_expand(context, layer, NULL, &expanded));
    assert_memory_equal(expanded.data, floats.data, (size_t)matrix_bytes(&floats));
}

static void conv1d_is_read_along_its_inputs(void **state) {
    nib_matrix floats = random_matrix(NIB_BF16, 24, 24), flipped = transposed(&floats, 1);
    add_floats("h.0.attn.c_proj.weight", &flipped, 0);
    const nib_layer *layer = nib_checkpoint_layer_at(open_model("{'model_type': 'gpt2'}"), 0);
    nib_quantized whole = quantize_whole("bf16", &floats, 1);
    assert_reads_and_packs(layer, &whole);
    nib_matrix expanded = new_matrix(NIB_F32, 5, 20);
    OK(nib_layer_expand(context, layer, &(nib_part){.rows = {3, 8}, .columns = {4, 24}},
                        &expanded));
    for (int n = 0; n < 5; n++)
        for (int k = 0; k < 20; k++)
            assert_true(element(&expanded, n, k) == element(&floats, n + 3, k + 4));
}

static void bad_calls_have_a_status(void **state) {
    nib_matrix floats = random_matrix(NIB_F32, 8, 32);
    nib_quantized weight = random_quantized((struct variant){"uint4-g32", NIB_F16}, 1, 8, 64),
                  found;
    add_floats("a.weight", &floats, 0);
    add_layer("b", "gptq-v2", &weight);
    nib_checkpoint *checkpoint = open_model(GPTQ);
    const nib_layer *layers[] = {nib_checkpoint_layer_at(checkpoint, 0),
                                 nib_checkpoint_layer_at(checkpoint, 1), NULL};
    nib_layers_options options = {sizeof options, .format = "mxfp4"};
    nib_weight *packed = NULL;
    size_t bytes = 0;
    INVALID(nib_layer_read(context, layers[1], NULL, NULL, 9999, &found), "0 bytes");
    INVALID(nib_layer_read_size(context, layers[1], &(nib_part){.rows = {4, 9}}, &bytes), "4 to 9");
    INVALID(nib_layer_read_size(context, layers[1], NULL, NULL), "bytes");
    INVALID(nib_layer_expand(context, layers[1], NULL, &floats), "8 x 64");
    INVALID(nib_layers_pack(context, layers, 2, &options, &packed), "mxfp4");
    INVALID(nib_layers_pack(context, layers + 1, 2, NULL, &packed), "null");
    INVALID(nib_layers_pack(context, layers, 0, NULL, &packed), "count");
    INVALID_WITH(options.format, "fp5", nib_layers_pack(context, layers, 1, &options, &packed),
                 "fp5");
    INVALID_WITH(options.axes, 7, nib_layers_pack(context, layers, 1, &options, &packed), "7");
    assert_null(packed);
}

static nib_status open_and_pack(const char *folder) {
    nib_checkpoint *checkpoint = NULL;
    nib_weight *weight = NULL;
    nib_status status = nib_checkpoint_survey(context, folder, &checkpoint);
    const nib_layer *layer = nib_checkpoint_layer(checkpoint, STACK);
    if (status == NIB_OK) status = nib_layers_pack(context, &layer, 1, NULL, &weight);
    nib_weight_destroy(weight);
    nib_checkpoint_close(checkpoint);
    return status;
}

static void any_allocation_may_fail(void **state) {
    nib_quantized weight = random_quantized((struct variant){"uint4-g32", NIB_F16, true}, 1, 8, 64);
    add_layer("mlp.experts.0.up_proj", "gptq-v2", &weight);
    add_layer("mlp.experts.1.up_proj", "gptq-v2", &weight);
    const char *folder = save_model(GPTQ);
    struct heap *heap = use_heap(1);
    OK(open_and_pack(folder)); // which grows the context's scratch
    struct heap before = *heap;
    OK(open_and_pack(folder));
    for (int failing = heap->calls - before.calls; failing > 0; failing--) {
        heap->failing_call = heap->calls + failing;
        assert_int_equal(open_and_pack(folder), NIB_OUT_OF_MEMORY);
        assert_int_equal(heap->live, before.live);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(experts_stored_one_each_are_a_stack),
        TEST(only_some_experts_may_be_reordered),
        TEST(layers_are_packed_one_after_another),
        TEST(parts_of_floats_quantize_as_the_whole_would),
        TEST(a_fused_set_shares_its_global_scale),
        TEST(each_order_of_inputs_gives_its_own_outputs),
        TEST(a_large_layer_takes_several_bands),
        TEST(conv1d_is_read_along_its_inputs),
        REFUSAL_TEST(bad_calls_have_a_status),
        TEST(any_allocation_may_fail),
    };
    int failed = RUN_ON_EVERY_TIER(tests);
    remove_model();
    return failed;
}
