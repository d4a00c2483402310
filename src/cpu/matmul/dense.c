// Dense products: one, several of the same x, or the three of a gated layer.
#include "cpu/cpu.h"
#include "cpu/matmul/gated.h"

struct scratch {
    struct row_block block;
    struct workspace workspaces[MOST_SHARED];
};

static struct scratch take_scratch(const nib_context *context, struct arena *arena,
                                   const struct product *products, int count, int64_t rows) {
    struct scratch scratch = {.block = nib_cpu_take_row_block(context, arena, rows)};
    nib_cpu_take_workspaces(context, arena, products, count, scratch.block.room,
                            scratch.workspaces);
    return scratch;
}

size_t nib_cpu_matmul_scratch(const nib_context *context, const nib_weight *weight, int64_t rows) {
    struct arena arena = {0};
    take_scratch(context, &arena, &(struct product){.weight = weight}, 1, rows);
    return arena.used;
}

// The row blocks are cut to suit the weight that takes longest.
static void multiply_rows(const nib_context *context, const struct product *products, int count,
                          struct row_block empty_block, const struct workspace *workspaces) {
    const nib_weight *widest = products->weight;
    struct breadth breadth = {.experts = 1};
    for (int i = 0; i < count; i++) {
        if (products[i].weight->rows > widest->rows) widest = products[i].weight;
        breadth.panels += cpu_weight_of(products[i].weight)->panels;
    }
    for (int64_t done = 0, rows = products->x.rows; done < rows;) {
        struct row_block block = empty_block;
        nib_cpu_add_to_row_block(context, cpu_weight_of(widest), breadth, &block, 0, rows - done);
        struct product parts[MOST_SHARED];
        for (int i = 0; i < count; i++) {
            parts[i] = products[i];
            parts[i].x = rows_of(products[i].x, done, block.rows);
            parts[i].y = rows_of(products[i].y, done, block.rows);
        }
        nib_cpu_multiply_shared(context, parts, count, &block, workspaces);
        done += block.rows;
    }
}

nib_status nib_cpu_matmul_shared(nib_context *context, const struct product *products, int count) {
    struct arena arena = {0};
    take_scratch(context, &arena, products, count, products->x.rows);
    TRY(move_to_scratch(context, &arena));
    struct scratch scratch = take_scratch(context, &arena, products, count, products->x.rows);
    multiply_rows(context, products, count, scratch.block, scratch.workspaces);
    return NIB_OK;
}

nib_status nib_cpu_matmul(nib_context *context, const struct product *product) {
    return nib_cpu_matmul_shared(context, product, 1);
}

struct layer_scratch {
    struct row_block block;
    struct gated_products products;
};

static struct layer_scratch take_layer_scratch(const nib_context *context, struct arena *arena,
                                               const struct moe *layer) {
    struct row_block block = nib_cpu_take_row_block(context, arena, layer->routing.tokens);
    return (struct layer_scratch){block, take_gated_products(context, arena, layer, block.room)};
}

size_t nib_cpu_mlp_scratch(const nib_context *context, const struct moe *layer) {
    if (layer->routing.top_k) return nib_cpu_moe_scratch(context, layer);
    struct arena arena = {0};
    take_layer_scratch(context, &arena, layer);
    return arena.used;
}

nib_status nib_cpu_mlp(nib_context *context, const struct moe *layer) {
    if (layer->routing.top_k) return nib_cpu_moe(context, layer);
    struct arena arena = {.used = nib_cpu_mlp_scratch(context, layer)};
    TRY(move_to_scratch(context, &arena));
    struct layer_scratch scratch = take_layer_scratch(context, &arena, layer);
    struct gated_products *products = &scratch.products;
    struct product *down = &products->of[products->down];

    int64_t tokens = layer->gate_up.x.rows;
    int64_t each = divide_up(tokens, divide_up(tokens, scratch.block.room));
    for (int64_t first = 0; first < tokens; first += each) {
        down->x.rows = smaller(each, tokens - first);
        down->y = rows_of(layer->down.y, first, down->x.rows);
        for (int i = 0; i < products->down; i++)
            products->of[i].x = rows_of(layer->gate_up.x, first, down->x.rows);
        multiply_rows(context, products->of, products->down, scratch.block, products->workspaces);
        multiply_rows(context, down, 1, scratch.block, products->workspaces + products->down);
    }
    return NIB_OK;
}
