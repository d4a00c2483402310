// What a dense gated layer has in common with a layer of experts.
#ifndef NIB_CPU_MATMUL_GATED_H
#define NIB_CPU_MATMUL_GATED_H

#include "cpu/matmul/product.h"

// A layer's products in order: gate and up, as one or two, and then down. They meet in scratch.
struct gated_products {
    struct product of[3];
    struct workspace workspaces[3];
    int down; // its place, which is also the number before it
};

// Rows are padded for whole vectors, and do not lie a power of two apart.
static inline nib_matrix take_floats(struct arena *arena, int64_t rows, int64_t columns) {
    int64_t stride = round_up(columns, 2 * (int64_t)UNIT) + UNIT;
    return (nib_matrix){take(arena, rows * stride, sizeof(float)), NIB_F32, rows, columns, stride};
}

// The caller sets the x of gate and up, and the y of down.
static inline struct gated_products take_gated_products(const nib_context *context,
                                                        struct arena *arena,
                                                        const struct moe *layer, int64_t rows) {
    int64_t first = layer->gate_up.weight->rows;
    int64_t second = layer->up.weight ? layer->up.weight->rows : 0;
    struct gated_products products = {.of = {layer->gate_up, layer->up}, .down = second ? 2 : 1};
    nib_matrix values = take_floats(arena, rows, first + second);
    if (values.data) {
        products.of[0].y = columns_of(values, 0, first);
        products.of[1].y = columns_of(values, first, second);
    }
    products.of[products.down] = layer->down;
    products.of[products.down].x = values;
    nib_cpu_take_workspaces(context, arena, products.of, products.down + 1, rows,
                            products.workspaces);
    return products;
}

#endif
