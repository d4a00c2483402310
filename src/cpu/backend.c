#include "cpu/cpu.h"
#include "layouts/permute.h"

const struct backend nib_cpu_backend = {
    .name = "cpu",
    .on_host = true,
    .quantize = nib_cpu_quantize,
    .dequantize = nib_cpu_dequantize,
    .plan_weight = nib_cpu_plan_weight,
    .build_weight = nib_cpu_build_weight,
    .has_same_groups = nib_cpu_has_same_groups,
    .pack = nib_cpu_pack,
    .matmul = nib_cpu_matmul,
    .matmul_experts = nib_cpu_matmul_experts,
    .moe = nib_cpu_moe,
    .matmul_scratch = nib_cpu_matmul_scratch,
    .experts_scratch = nib_cpu_experts_scratch,
    .moe_scratch = nib_cpu_moe_scratch,
    .route = nib_cpu_route,
    .repeat_heads = nib_cpu_repeat_heads,
    .permute = nib_cpu_permute,
    .unpack = nib_cpu_unpack,
    .reserve_for_pack = nib_cpu_reserve_for_pack,
};
