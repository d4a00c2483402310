// A weight in sections, each with its own order of inputs, runs them one after another.
#include "cpu/cpu.h"
#include "cpu/matmul/product.h"

// The handle holds no panels. Its sizes are those that scratch must have for any section.
nib_weight *nib_cpu_join_sections(const nib_weight *plan) {
    struct cpu_weight *joined = plan->memory;
    *joined = *cpu_weight_of(plan->sections[0]);
    joined->common = *plan;
    for (size_t i = 1; i < plan->section_count; i++) {
        const struct cpu_weight *section = cpu_weight_of(plan->sections[i]);
        joined->most_units = larger(joined->most_units, section->most_units);
        joined->most_segments = larger(joined->most_segments, section->most_segments);
    }
    return &joined->common;
}

void nib_cpu_multiply_sections(const nib_context *context, const struct product *product,
                               const struct row_block *block, const struct workspace *workspace) {
    int64_t first = 0;
    for (size_t i = 0; i < product->weight->section_count; i++) {
        struct product part = *product;
        part.weight = product->weight->sections[i];
        part.y = columns_of(product->y, first, part.weight->rows);
        nib_matrix bias =
            product->bias ? columns_of(*product->bias, first, part.weight->rows) : (nib_matrix){0};
        part.bias = product->bias ? &bias : NULL;
        nib_cpu_multiply(context, &part, block, workspace);
        first += part.weight->rows;
    }
}
