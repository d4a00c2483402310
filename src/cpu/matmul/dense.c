#include "cpu/cpu.h"

struct scratch {
    struct row_block block;
    struct workspace workspace;
};

static struct scratch take_scratch(const nib_context *context, struct arena *arena,
                                   const nib_weight *weight, int64_t rows) {
    struct row_block block = nib_cpu_take_row_block(context, arena, rows);
    return (struct scratch){
        block, nib_cpu_take_workspace(context, arena, cpu_weight_of(weight), block.room)};
}

size_t nib_cpu_matmul_scratch(const nib_context *context, const nib_weight *weight, int64_t rows) {
    struct arena arena = {0};
    take_scratch(context, &arena, weight, rows);
    return arena.used;
}

nib_status nib_cpu_matmul(nib_context *context, const struct product *product) {
    int64_t rows = product->x.rows;
    struct arena arena = {.used = nib_cpu_matmul_scratch(context, product->weight, rows)};
    TRY(move_to_scratch(context, &arena));
    struct scratch scratch = take_scratch(context, &arena, product->weight, rows);
    for (int64_t done = 0; done < rows;) {
        struct row_block block = scratch.block;
        nib_cpu_add_to_row_block(context, cpu_weight_of(product->weight), &block, 0, rows - done);
        struct product part = *product;
        part.x = rows_of(product->x, done, block.rows);
        part.y = rows_of(product->y, done, block.rows);
        nib_cpu_multiply(context, &part, &block, &scratch.workspace);
        done += block.rows;
    }
    return NIB_OK;
}
