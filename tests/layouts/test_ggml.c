// ggml's blocks, to and from plain arrays and packed weights. The Python tests check what their
// bytes mean.
#include "grids.h"

#include <nibblas/ggml.h>

enum { MOST_TYPES = 64, Q4_K = 12, IQ2_XS = 17, MXFP4 = 39, NVFP4 = 40 };

#define FOR_EACH_TYPE(type)                                                                        \
    for (int type = 0; type < MOST_TYPES; type++)                                                  \
        if (nib_ggml_describe(type).format && (set_case("type %d", type), true))

static int64_t row_bytes_of(const nib_ggml_tensor *tensor) {
    nib_ggml_type type = nib_ggml_describe(tensor->type);
    return tensor->columns / type.block_columns * type.block_bytes;
}

static int64_t size_of(const nib_ggml_tensor *tensor) {
    return tensor->experts * tensor->rows * row_bytes_of(tensor);
}

static nib_ggml_tensor new_tensor(int type, int64_t experts, int64_t rows, int64_t blocks) {
    nib_ggml_tensor tensor = {type, rows, blocks * nib_ggml_describe(type).block_columns, experts};
    tensor.blocks.data = new_buffer(size_of(&tensor), 1);
    return tensor;
}

static nib_ggml_tensor any_bytes(int type, int64_t experts, int64_t rows, int64_t blocks) {
    nib_ggml_tensor tensor = new_tensor(type, experts, rows, blocks);
    uint8_t *bytes = tensor.blocks.data;
    for (int64_t i = 0; i < size_of(&tensor); i++) bytes[i] = (uint8_t)random_below(256);
    return tensor;
}

static nib_ggml_tensor part_of(nib_ggml_tensor whole, nib_range experts, nib_range rows) {
    int64_t row_bytes = row_bytes_of(&whole), first = experts.begin * whole.rows + rows.begin;
    whole.blocks = (nib_plane){(uint8_t *)whole.blocks.data + first * row_bytes, row_bytes,
                               whole.rows * row_bytes};
    whole.experts = experts.end - experts.begin;
    whole.rows = rows.end - rows.begin;
    return whole;
}

static nib_quantized arrays_for(const nib_ggml_tensor *tensor) {
    nib_quantized arrays;
    nib_plane_sizes sizes;
    OK(nib_ggml_shape(context, tensor, &arrays));
    OK(nib_quantized_sizes(context, &arrays, &sizes));
    OK(nib_quantized_place(context, &arrays, new_buffer((int64_t)sizes.placed_bytes, 4),
                           sizes.placed_bytes));
    return arrays;
}

static void any_bytes_come_back_from_plain_arrays(void **state) {
    FOR_EACH_TYPE(type) {
        assert_int_equal(nib_ggml_type_of(nib_ggml_describe(type).format), type);
        nib_ggml_tensor tensor = any_bytes(type, 2, 5, 3), back = new_tensor(type, 2, 5, 3);
        nib_quantized arrays = arrays_for(&tensor);
        OK(nib_from_ggml(context, &tensor, &arrays));
        OK(nib_to_ggml(context, &arrays, &back));
        assert_memory_equal(back.blocks.data, tensor.blocks.data, (size_t)size_of(&tensor));
    }
}

static void any_bytes_come_back_from_a_packed_weight(void **state) {
    FOR_EACH_TYPE(type) {
        int64_t blocks = nib_ggml_describe(type).block_columns == 256 ? 3 : 19;
        nib_ggml_tensor tensor = any_bytes(type, 3, 75, blocks);
        nib_ggml_tensor back = new_tensor(type, 3, 75, blocks);
        nib_weight *weight;
        OK(nib_ggml_pack(context, &tensor, NULL, &weight));
        keep(weight);
        const nib_range cuts[] = {{0, 1}, {1, 41}, {41, 75}};
        for (size_t i = 0; i < COUNT(cuts); i++)
            for (int64_t first = 0, end = 1; first < 3; first = end, end = 3) {
                nib_ggml_tensor piece = part_of(back, (nib_range){first, end}, cuts[i]);
                OK(nib_ggml_read(context, weight, &piece, first, cuts[i].begin));
            }
        assert_memory_equal(back.blocks.data, tensor.blocks.data, (size_t)size_of(&tensor));
    }
}

static void assert_same_products(const nib_weight *got, const nib_weight *wanted,
                                 const nib_matrix *x) {
    nib_routing routing = {COPY_OF(((int32_t[]){0, 1, 1, 0})), NULL, 2, 2};
    int64_t rows = nib_weight_describe(wanted).rows;
    nib_matrix a = new_matrix(NIB_F32, 4, rows), b = new_matrix(NIB_F32, 4, rows);
    OK(nib_matmul_experts(context, got, x, &routing, &a, NULL));
    OK(nib_matmul_experts(context, wanted, x, &routing, &b, NULL));
    assert_true(element(&b, 3, rows - 1) == element(&b, 3, rows - 1));
    assert_memory_equal(a.data, b.data, (size_t)matrix_bytes(&a));
}

// Large inputs that face weak columns take another path, which packing must have prepared.
static void packed_blocks_multiply_as_packed_arrays_do(void **state) {
    enum { ROWS = 70, COLUMNS = 512 };
    nib_matrix weights = random_matrix(NIB_F32, 2 * ROWS, COLUMNS);
    nib_matrix x = random_matrix(NIB_F32, 2, COLUMNS);
    for (int64_t k = 0; k < COLUMNS; k += 3) {
        for (int64_t n = 0; n < weights.rows; n++) set_element(&weights, n, k, 0);
        set_element(&x, 0, k, 1e4);
    }
    FOR_EACH_TYPE(type) {
        nib_ggml_tensor tensor =
            new_tensor(type, 2, ROWS, COLUMNS / nib_ggml_describe(type).block_columns);
        nib_quantized arrays = arrays_for(&tensor);
        if (arrays.global_scale) tensor.global_scale = new_buffer(2 * sizeof(float), 4);
        OK(nib_quantize(context, &weights, &arrays, NULL));
        OK(nib_to_ggml(context, &arrays, &tensor));

        nib_weight *wanted, *whole, *in_pieces;
        nib_pack_options options = {.size = sizeof options};
        OK(nib_pack(context, &arrays, 1, NULL, &wanted));
        OK(nib_packed_size(context, &arrays, 1, &options.memory_bytes));
        options.memory = new_buffer((int64_t)options.memory_bytes, 1);
        OK(nib_ggml_pack(context, &tensor, &options, &whole));
        assert_same_products(keep(whole), keep(wanted), &x);

        OK(nib_weight_create(context, &arrays, 1, NULL, &in_pieces));
        const nib_range cuts[] = {{37, ROWS}, {0, 5}, {5, 37}};
        for (size_t i = 0; i < COUNT(cuts); i++) {
            nib_ggml_tensor piece = part_of(tensor, (nib_range){0, 2}, cuts[i]);
            OK(nib_ggml_fill(context, in_pieces, &piece, 0, cuts[i].begin));
        }
        assert_same_products(keep(in_pieces), wanted, &x);
    }
}

static void bad_tensors(void **state) {
    nib_ggml_tensor tensor = any_bytes(Q4_K, 2, 4, 2), scaled = new_tensor(NVFP4, 1, 4, 1);
    nib_quantized arrays = arrays_for(&tensor), scaled_arrays = arrays_for(&scaled);
    nib_weight *weight, *other;
    OK(nib_from_ggml(context, &tensor, &arrays));
    OK(nib_from_ggml(context, &scaled, &scaled_arrays));
    OK(nib_ggml_pack(context, &tensor, NULL, &weight));
    keep(weight);
    assert_int_equal(nib_ggml_type_of("int4-g32"), -1);
    assert_null(nib_ggml_describe(-1).name);

    UNSUPPORTED_WITH(tensor.type, IQ2_XS, nib_ggml_pack(context, &tensor, NULL, &other), "IQ2_XS");
    UNSUPPORTED_WITH(tensor.type, 4, nib_from_ggml(context, &tensor, &arrays), "type 4");
    INVALID_WITH(tensor.type, MXFP4, nib_from_ggml(context, &tensor, &arrays), "mxfp4");
    INVALID_WITH(tensor.type, MXFP4, nib_ggml_read(context, weight, &tensor, 0, 0), "mxfp4");
    INVALID_WITH(tensor.columns, 288, nib_from_ggml(context, &tensor, &arrays), "blocks of 256");
    INVALID_WITH(tensor.blocks.data, NULL, nib_to_ggml(context, &arrays, &tensor), "NULL");
    INVALID_WITH(tensor.blocks.row_bytes, 287, nib_to_ggml(context, &arrays, &tensor), "288");
    INVALID_WITH(tensor.blocks.expert_bytes, 9, nib_to_ggml(context, &arrays, &tensor), "1152");
    INVALID_WITH(tensor.blocks.data, arrays.codes.data, nib_to_ggml(context, &arrays, &tensor),
                 "overlaps");
    INVALID_WITH(arrays.rows, 3, nib_to_ggml(context, &arrays, &tensor), "[2, 3, 512]");
    INVALID_WITH(*(uint8_t *)arrays.minimums.data, 64, nib_to_ggml(context, &arrays, &tensor),
                 "64");
    INVALID_WITH(*scaled_arrays.global_scale, 2, nib_to_ggml(context, &scaled_arrays, &scaled),
                 "global_scale");
    INVALID_WITH(tensor.rows, 4, nib_ggml_fill(context, weight, &tensor, 0, 1), "do not fit");
    INVALID_WITH(tensor.rows, 4, nib_ggml_read(context, weight, &tensor, 1, 0), "do not fit");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(any_bytes_come_back_from_plain_arrays),
        TEST(any_bytes_come_back_from_a_packed_weight),
        TEST(packed_blocks_multiply_as_packed_arrays_do),
        REFUSAL_TEST(bad_tensors),
    };
    return RUN_ON_EVERY_TIER(tests);
}
