// Bad arguments to the calls that describe, quantize, shard and pack weights.
#include "support/buffers.h"
#include "support/product.h"
#include "support/refusal.h"

#include <math.h>

enum { EXPERTS = 3, ROWS = 21, COLUMNS = 96 };
static const struct variant UINT4 = {"uint4-g32", NIB_F16, false};
static const struct variant ACT_ORDER = {"uint4-g32", NIB_F16, true};
static const struct variant NVFP4 = {.format = "nvfp4"};

// What the calls below take, valid until a test changes it.
static nib_quantized view;
static nib_matrix floats;

static void use_weight(struct variant variant) {
    view = random_quantized(variant, EXPERTS, ROWS, COLUMNS);
    floats = random_matrix(NIB_F32, (int64_t)EXPERTS * ROWS, COLUMNS);
}

// ---- Every call that takes a view, in one form -----------------------------------------------

typedef nib_status view_call(nib_context *through, nib_quantized *quantized);

static nib_status call_sizes(nib_context *through, nib_quantized *quantized) {
    return nib_quantized_sizes(through, quantized, &(nib_plane_sizes){0});
}

static nib_status call_packed_size(nib_context *through, nib_quantized *quantized) {
    return nib_packed_size(through, quantized, 1, &(size_t){0});
}

typedef nib_status weight_maker(nib_context *through, const nib_quantized *parts, size_t count,
                                const nib_pack_options *options, nib_weight **weight);

static nib_status make_weight(weight_maker *make, nib_context *through,
                              const nib_quantized *quantized) {
    nib_weight *weight = NULL;
    nib_status status = make(through, quantized, 1, NULL, &weight);
    assert_true((status == NIB_OK) == (keep(weight) != NULL));
    return status;
}

static nib_status call_create(nib_context *through, nib_quantized *quantized) {
    return make_weight(nib_weight_create, through, quantized);
}

static nib_status call_check(nib_context *through, nib_quantized *quantized) {
    return nib_quantized_check(through, quantized);
}

static nib_status call_pack(nib_context *through, nib_quantized *quantized) {
    return make_weight(nib_pack, through, quantized);
}

static nib_status call_dequantize(nib_context *through, nib_quantized *quantized) {
    return nib_dequantize(through, quantized, &floats);
}

static nib_status call_quantize(nib_context *through, nib_quantized *quantized) {
    return nib_quantize(through, &floats, quantized, NULL);
}

static nib_status call_shard(nib_context *through, nib_quantized *quantized) {
    return nib_shard(through, quantized, (nib_range){0, 1}, (nib_range){0, 1}, &(nib_quantized){0});
}

// ---- Tests -----------------------------------------------------------------------------------

static void bad_descriptions(void **state) {
    view_call *const calls[] = {call_sizes,      call_packed_size, call_create,
                                call_check,      call_pack,        call_shard,
                                call_dequantize, call_quantize,    nib_quantized_allocate};
    use_weight(UINT4);
    for (size_t i = 0; i < COUNT(calls); i++) {
        view_call *call = calls[i];
        assert_int_equal(call(NULL, &view), NIB_INVALID_ARGUMENT);
        INVALID(call(context, NULL), "NULL");
        INVALID_WITH(view.format, NULL, call(context, &view), "NULL");
        INVALID_WITH(view.format, "int7-g32", call(context, &view), "int7-g32");
        INVALID_WITH(view.scale_dtype, (nib_dtype)77, call(context, &view), "77");
        INVALID_WITH(view.rows, 0, call(context, &view), "0");
        INVALID_WITH(view.rows, -21, call(context, &view), "-21");
        INVALID_WITH(view.columns, 0, call(context, &view), "0");
        INVALID_WITH(view.columns, INT64_MIN, call(context, &view), "-9223372036854775808");
        INVALID_WITH(view.experts, -3, call(context, &view), "-3");
        INVALID_WITH(view.row_origin, -5, call(context, &view), "-5");
        INVALID_WITH(view.column_origin, -5, call(context, &view), "-5");
        UNSUPPORTED_WITH(view.rows, 1LL << 31, call(context, &view), "2147483648");
        UNSUPPORTED_WITH(view.columns, 16777217, call(context, &view), "16777217");
        UNSUPPORTED_WITH(view.experts, 1048577, call(context, &view), "1048577");
        UNSUPPORTED_WITH(view.rows, HUGE_SIZE, call(context, &view), HUGE_TEXT);

        // Each size is within its limit, and their product is not.
        nib_quantized vast = {"bf16", .rows = INT32_MAX, .columns = 1 << 24, .experts = 1 << 20};
        INVALID(call(context, &vast), "2147483647");
    }
    INVALID(nib_quantized_sizes(context, &view, NULL), "NULL");
    INVALID(nib_packed_size(context, &view, 1, NULL), "NULL");
    INVALID(nib_pack(context, &view, 1, NULL, NULL), "NULL");
    INVALID(nib_weight_create(context, &view, 1, NULL, NULL), "NULL");
}

static void bad_planes(void **state) {
    view_call *const calls[] = {call_check, call_pack, call_dequantize, call_quantize};
    use_weight(UINT4);
    for (size_t i = 0; i < COUNT(calls); i++) {
        view_call *call = calls[i];
        INVALID_WITH(view.codes.data, NULL, call(context, &view), "codes");
        INVALID_WITH(view.scales.data, NULL, call(context, &view), "scales");
        INVALID_WITH(view.zeros.data, NULL, call(context, &view), "zeros");
        INVALID_WITH(view.codes.row_bytes, 47, call(context, &view), "47");
        INVALID_WITH(view.codes.row_bytes, -48, call(context, &view), "-48");
        INVALID_WITH(view.codes.row_bytes, HUGE_SIZE, call(context, &view), HUGE_TEXT);
        INVALID_WITH(view.scales.row_bytes, 5, call(context, &view), "5");
        INVALID_WITH(view.zeros.expert_bytes, -63, call(context, &view), "-63");
        INVALID_WITH(view.scales.expert_bytes, HUGE_SIZE, call(context, &view), HUGE_TEXT);
    }
}

static void indices_and_zero_points_out_of_range(void **state) {
    view_call *const calls[] = {call_check, call_pack, call_dequantize};
    use_weight(ACT_ORDER);
    int32_t *last_index = (int32_t *)view.g_idx + (ptrdiff_t)EXPERTS * COLUMNS - 1;
    uint8_t *last_zero = (uint8_t *)view.zeros.data + EXPERTS * view.zeros.expert_bytes - 1;
    for (size_t i = 0; i < COUNT(calls); i++) {
        view_call *call = calls[i];
        INVALID_WITH(*last_index, 3, call(context, &view), "3");
        INVALID_WITH(*last_index, -1, call(context, &view), "-1");
        INVALID_WITH(*last_index, INT32_MAX, call(context, &view), "2147483647");
        INVALID_WITH(*last_zero, 16, call(context, &view), "16");
        INVALID_WITH(*last_zero, 255, call(context, &view), "255");
        INVALID_WITH(view.groups, 2, call(context, &view), "g_idx");
        INVALID_WITH(view.groups, -4, call(context, &view), "-4");
        INVALID_WITH(view.g_idx_stride, -96, call(context, &view), "-96");
        UNSUPPORTED_WITH(view.g_idx_stride, HUGE_SIZE, call(context, &view), HUGE_TEXT);
        UNSUPPORTED_WITH(view.format, "mxfp4", call(context, &view), "g_idx");
    }
    INVALID_WITH(*last_index, 12345, call_packed_size(context, &view), "12345");
    INVALID_WITH(*last_index, 12345, call_create(context, &view), "12345");
}

static void bad_float_matrices(void **state) {
    view_call *const calls[] = {call_dequantize, call_quantize};
    use_weight(UINT4);
    for (size_t i = 0; i < COUNT(calls); i++) {
        view_call *call = calls[i];
        INVALID_WITH(floats.data, NULL, call(context, &view), "NULL");
        INVALID_WITH(floats.dtype, (nib_dtype)-2, call(context, &view), "-2");
        INVALID_WITH(floats.rows, ROWS, call(context, &view), "21");
        INVALID_WITH(floats.columns, 95, call(context, &view), "95");
        INVALID_WITH(floats.stride, 95, call(context, &view), "95");
        INVALID_WITH(floats.stride, HUGE_SIZE, call(context, &view), HUGE_TEXT);
        char *last_byte = (char *)floats.data + matrix_bytes(&floats) - 1;
        INVALID_WITH(view.codes.data, floats.data, call(context, &view), "overlap");
        INVALID_WITH(view.scales.data, last_byte, call(context, &view), "overlap");
    }
    INVALID(nib_quantize(context, NULL, &view, NULL), "NULL");
    INVALID(nib_dequantize(context, &view, NULL), "NULL");
    INVALID_WITH(view.scales.data, view.codes.data, call_quantize(context, &view), "overlap");
    INVALID_WITH(view.codes.expert_bytes, 48, call_quantize(context, &view), "48");
}

static void bad_quantize_options(void **state) {
    nib_quantize_options options = {.size = sizeof options};
#define QUANTIZE nib_quantize(context, &floats, &view, &options)
    use_weight(ACT_ORDER);
    REFUSED(NIB_UNSUPPORTED, QUANTIZE, "g_idx");
    view.g_idx = NULL;
    UNSUPPORTED_WITH(view.row_origin, 7, QUANTIZE, "7");
    INVALID_WITH(options.size, 0, QUANTIZE, "size");
    INVALID_WITH(options.size, 7, QUANTIZE, "7");
    INVALID_WITH(options.rounding, (nib_rounding)66, QUANTIZE, "66");
    INVALID_WITH(options.rounding, NIB_ROUNDING_FLOOR, QUANTIZE, "floor");
    float given[EXPERTS] = {1, 1, 1};
    INVALID_WITH(options.global_scale, given, QUANTIZE, "global_scale");

    nib_matrix statistics = {floats.data, NIB_F32, 2, view.columns};
    INVALID_WITH(options.importance, &statistics, QUANTIZE, "importance has 2 rows");
    INVALID_WITH(options.hessian, &statistics, QUANTIZE, "hessian has 2 rows");
    options.importance = &statistics;
    statistics.rows = 1;
    INVALID_WITH(statistics.columns, 5, QUANTIZE, "5 columns");
    INVALID_WITH(statistics.dtype, NIB_BF16, QUANTIZE, "must be f32");
    INVALID_WITH(statistics.data, view.codes.data, QUANTIZE, "overlap");
    options.importance = NULL;

    use_weight(NVFP4);
    options.global_scale = given;
    INVALID_WITH(given[2], 0, QUANTIZE, "0");
    INVALID_WITH(given[2], -2.5F, QUANTIZE, "-2.5");
    INVALID_WITH(given[2], NAN, QUANTIZE, "nan");
    INVALID_WITH(given[2], INFINITY, QUANTIZE, "inf");
    INVALID_WITH(view.global_scale, NULL, QUANTIZE, "global_scale");
    OK(QUANTIZE);
}

static void bad_cuts(void **state) {
    use_weight(UINT4);
    nib_range rows = {0, ROWS}, columns = {0, COLUMNS};
    nib_quantized shard = {.rows = -1};
#define SHARD nib_shard(context, &view, rows, columns, &shard)
    INVALID_WITH(rows.begin, -1, SHARD, "-1");
    INVALID_WITH(rows.end, 22, SHARD, "22");
    INVALID_WITH(rows.begin, ROWS, SHARD, "21");
    INVALID_WITH(columns.begin, 97, SHARD, "97");
    INVALID_WITH(columns.begin, INT64_MIN, SHARD, "-9223372036854775808");
    INVALID_WITH(columns.end, HUGE_SIZE, SHARD, HUGE_TEXT);
    INVALID(nib_shard(context, &view, rows, columns, NULL), "NULL");
    assert_int_equal(shard.rows, -1);
}

static void parts_that_disagree(void **state) {
    use_weight(UINT4);
    nib_quantized parts[] = {view, view};
    nib_pack_options options = {.size = sizeof options};
    nib_weight *weight = NULL;
#define PACK nib_pack(context, parts, 2, &options, &weight)
    INVALID(nib_pack(context, parts, 0, NULL, &weight), "0");
    INVALID_WITH(parts[1].format, "uint4-g64", PACK, "uint4-g64");
    INVALID_WITH(parts[1].scale_dtype, NIB_BF16, PACK, "scale_dtype is 2");
    INVALID_WITH(parts[1].experts, 2, PACK, "2");
    INVALID_WITH(parts[1].columns, 80, PACK, "80");
    INVALID_WITH(parts[1].column_origin, 6, PACK, "6");
    INVALID_WITH(options.size, 1, PACK, "size");

    OK(nib_packed_size(context, parts, 2, &options.memory_bytes));
    options.memory = new_buffer((int64_t)options.memory_bytes, 1);
    INVALID_WITH(options.memory_bytes, 123, PACK, "123");
    INVALID_WITH(options.memory_bytes, options.memory_bytes - 1, PACK, "memory_bytes");
    INVALID_WITH(parts[1].codes.data, options.memory, PACK, "overlap");
    INVALID_WITH(*(uint8_t *)view.zeros.data, 99, PACK, "99");
    assert_null(weight);
}

static void pieces_that_do_not_fit(void **state) {
    use_weight(UINT4);
    nib_pack_options options = {.size = sizeof options};
    OK(nib_packed_size(context, &view, 1, &options.memory_bytes));
    options.memory = new_buffer((int64_t)options.memory_bytes, 1); // so that a change is seen
    nib_weight *weight = NULL;
    OK(nib_weight_create(context, &view, 1, &options, &weight));
    keep(weight);
    nib_quantized piece = random_quantized(UINT4, 2, 10, COLUMNS);
    int64_t expert = 1, row = 11;
#define FILL nib_weight_fill(context, weight, &piece, expert, row)
    assert_int_equal(nib_weight_fill(NULL, weight, &piece, 0, 0), NIB_INVALID_ARGUMENT);
    INVALID(nib_weight_fill(context, weight, NULL, 0, 0), "NULL");
    INVALID_WITH(weight, NULL, FILL, "NULL");
    INVALID_WITH(expert, 2, FILL, "2");
    INVALID_WITH(expert, -1, FILL, "-1");
    INVALID_WITH(expert, INT64_MAX, FILL, "9223372036854775807");
    INVALID_WITH(row, 12, FILL, "12");
    INVALID_WITH(row, -1, FILL, "-1");
    INVALID_WITH(row, INT64_MAX, FILL, "9223372036854775807");
    INVALID_WITH(piece.format, "int4-g32", FILL, "int4-g32");
    INVALID_WITH(piece.columns, 64, FILL, "64");
    INVALID_WITH(piece.scale_dtype, NIB_BF16, FILL, "scale_dtype is 2");
    INVALID_WITH(piece.zeros.data, NULL, FILL, "zeros");
    INVALID_WITH(((uint8_t *)piece.zeros.data)[59], 44, FILL, "44");
    OK(FILL);
    piece = random_quantized(ACT_ORDER, 2, 10, COLUMNS);
    INVALID(FILL, "g_idx");

    use_weight(ACT_ORDER);
    weight = pack(&view);
    INVALID(FILL, "g_idx of expert 1");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        REFUSAL_TEST(bad_descriptions),
        REFUSAL_TEST(bad_planes),
        REFUSAL_TEST(indices_and_zero_points_out_of_range),
        REFUSAL_TEST(bad_float_matrices),
        REFUSAL_TEST(bad_quantize_options),
        REFUSAL_TEST(bad_cuts),
        REFUSAL_TEST(parts_that_disagree),
        REFUSAL_TEST(pieces_that_do_not_fit),
    };
    return RUN_ON_EVERY_TIER(tests);
}
