#include "cpu/cpu.h"
#include "cpu/matmul/weight.h"

static void convert_floats(const nib_context *context, void *to, nib_dtype to_dtype,
                           const void *from, nib_dtype from_dtype, int64_t count) {
    context->tier->quantize->convert(to, to_dtype, from, from_dtype, count);
}

static int32_t largest_magnitude(const nib_context *context, const void *values, nib_dtype dtype,
                                 int64_t count, bool finite_only) {
    return context->tier->quantize->largest_magnitude(values, dtype, count, finite_only);
}

static void transpose_strip(const struct output_block *job, const struct view *strip,
                            int64_t first_input) {
    cpu_weight_of(job->weight)->tier->transpose_strip(job, strip, first_input);
}

const struct backend nib_cpu_backend = {
    .name = "cpu",
    .on_host = true,
    .quantize = nib_cpu_quantize,
    .dequantize = nib_cpu_dequantize,
    .plan_weight = nib_cpu_plan_weight,
    .build_weight = nib_cpu_build_weight,
    .has_same_groups = nib_cpu_has_same_groups,
    .pack = nib_cpu_pack,
    .read = nib_cpu_read,
    .read_order = nib_cpu_read_order,
    .matmul = nib_cpu_matmul,
    .matmul_experts = nib_cpu_matmul_experts,
    .matmul_scratch = nib_cpu_matmul_scratch,
    .experts_scratch = nib_cpu_experts_scratch,
    .mlp_scratch = nib_cpu_mlp_scratch,
    .gather_rows = nib_cpu_gather_rows,
    .dequantize_rows = nib_cpu_dequantize_rows,
    .matmul_shared = nib_cpu_matmul_shared,
    .mlp = nib_cpu_mlp,
    .attention = nib_cpu_attention,
    .route = nib_cpu_route,
    .repeat_heads = nib_cpu_repeat_heads,
    .permute = nib_cpu_permute,
    .convert_floats = convert_floats,
    .largest_magnitude = largest_magnitude,
    .transpose = nib_cpu_transpose,
    .reorder_scratch = nib_cpu_reorder_scratch,
    .reorder_columns = nib_cpu_reorder_columns,
    .join_sections = nib_cpu_join_sections,
    .joined_bytes = sizeof(struct cpu_weight),
    .unpack = nib_cpu_unpack,
    .transpose_strip = transpose_strip,
    .reserve_for_pack = nib_cpu_reserve_for_pack,
};
