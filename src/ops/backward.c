// The product of a backward pass. Kernels only sum along K, so the weight is transposed and packed
// again, a block of its outputs at a time.
#include "ops/arrays.h"
#include "ops/strips.h"
#include "ops/view.h"

enum { BLOCK_BYTES = 16 << 20 };

struct backward {
    struct output_block block;
    nib_quantized shape; // of the transposed block
    int64_t most_outputs;
    nib_precision precision;
    nib_pack_options room;
    nib_matrix x, y;
    nib_matrix sums, part; // in f32, if there are several blocks
};

static void move_strip(const void *argument, const struct view *strip, int64_t expert,
                       int64_t row) {
    (void)expert;
    const struct output_block *block = argument;
    block->weight->backend->transpose_strip(block, strip, row);
}

static nib_status multiply_block(nib_context *context, const struct backward *pass,
                                 const nib_matrix *x, const nib_matrix *y) {
    struct view piece;
    nib_weight *transposed = NULL;
    TRY(nib_check_view(context, &pass->shape, VIEW_SHAPE, &piece));
    TRY(nib_weight_create(context, &pass->shape, 1, &pass->room, &transposed));
    struct strips strips = {&piece, .move = move_strip, .argument = &pass->block};
    TRY(nib_fill_by_strips(context, transposed, &strips, weight_region(pass->block.weight)));
    nib_matmul_options options = {.size = sizeof options, .precision = pass->precision};
    return nib_matmul(context, transposed, x, y, &options);
}

static void add_part(float *restrict sums, const float *restrict part, int64_t count) {
    for (int64_t i = 0; i < count; i++) sums[i] += part[i];
}

static nib_status multiply_blocks(nib_context *context, const nib_weight *weight,
                                  struct backward *pass) {
    struct output_block *block = &pass->block;
    const nib_matrix *y = &pass->y;
    for (int64_t first = 0; first < weight->rows; first += pass->shape.columns) {
        block->first_row = first;
        block->weight = section_at(weight, &block->first_row);
        pass->shape.columns = smaller(pass->most_outputs, block->weight->rows - block->first_row);
        nib_matrix x = columns_of(pass->x, first, pass->shape.columns);
        if (!pass->sums.data) return multiply_block(context, pass, &x, y);
        TRY(multiply_block(context, pass, &x, first ? &pass->part : &pass->sums));
        if (first) add_part(pass->sums.data, pass->part.data, y->rows * y->columns);
    }
    for (int64_t row = 0; row < y->rows; row++)
        context->backend->convert_floats(context, matrix_at(y, row, 0), y->dtype,
                                         matrix_at(&pass->sums, row, 0), NIB_F32, y->columns);
    return NIB_OK;
}

static void choose_blocks(const nib_weight *weight, struct backward *pass) {
    int64_t bytes = pass->precision == NIB_FAST ? 1 : pass->x.dtype == NIB_BF16 ? 2 : 4;
    int64_t most = larger(BLOCK_BYTES / bytes / weight->columns, TRANSPOSED_GROUP);
    int64_t even = divide_up(weight->rows, divide_up(weight->rows, most));
    pass->most_outputs = round_up(even, TRANSPOSED_GROUP);
    pass->shape = (nib_quantized){.format = bytes == 1   ? "int8-g128"
                                            : bytes == 2 ? "bf16"
                                                         : "f32",
                                  .rows = weight->columns,
                                  .columns = pass->most_outputs,
                                  .scale_dtype = NIB_F32};
}

nib_status nib_matmul_backward(nib_context *context, const nib_weight *weight, int64_t expert,
                               const nib_matrix *x, const nib_matrix *y, nib_precision precision) {
    REQUIRE_CONTEXT(context);
    TRY(nib_require_host(context));
    TRY(check_weight(context, "weight", weight));
    REQUIRE(context, expert >= 0 && expert < weight->experts,
            "expert is %" PRId64 ", but the weight has %" PRId64, expert, weight->experts);
    REQUIRE(context, (unsigned)precision <= NIB_FAST,
            "precision is %d; expected NIB_ACCURATE or NIB_FAST", (int)precision);
    struct backward pass = {
        .block.expert = expert, .precision = precision, .room.size = sizeof pass.room};
    TRY(nib_check_matrix(context, "x", x, ANY, weight->rows, &pass.x));
    TRY(nib_check_matrix(context, "y", y, x->rows, weight->columns, &pass.y));
    struct region inputs[] = {matrix_region("x", &pass.x), weight_region(weight)};
    TRY(nib_check_apart(context, matrix_region("y", &pass.y), inputs, COUNT(inputs)));
    if (!x->rows) return NIB_OK;

    choose_blocks(weight, &pass);
    TRY(nib_packed_size(context, &pass.shape, 1, &pass.room.memory_bytes));
    bool in_blocks = weight->section_count || weight->rows > pass.most_outputs;
    size_t floats = in_blocks ? (size_t)(y->rows * y->columns) : 0;
    void *memory = NULL;
    TRY(nib_allocate(context, 2 * floats * sizeof(float) + pass.room.memory_bytes, &memory));
    pass.room.memory = (float *)memory + 2 * floats;
    if (in_blocks) {
        pass.sums = pass.part = (nib_matrix){memory, NIB_F32, y->rows, y->columns, y->columns};
        pass.part.data = (float *)memory + floats;
    }
    nib_status status = multiply_blocks(context, weight, &pass);
    context->allocator.release(context->allocator.state, memory);
    return status;
}
