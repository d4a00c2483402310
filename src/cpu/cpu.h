// The CPU back end's operations. Their arguments have been checked, so they fail only when memory
// runs out or weights do not fit their format, and find that out before they write anything.
#ifndef NIB_CPU_CPU_H
#define NIB_CPU_CPU_H

#include "cpu/matmul/product.h"
#include "runtime/permutation.h"

enum { LEAST_ELEMENTS = 32 << 10 }; // of a weight, to be worth a thread that converts them

nib_status nib_cpu_quantize(nib_context *context, const nib_matrix *weights,
                            const struct view *target, const nib_quantize_options *options,
                            const struct arrangement *arrangement);
nib_status nib_cpu_dequantize(nib_context *context, const struct view *source,
                              const nib_matrix *weights);

nib_status nib_cpu_plan_weight(nib_context *context, const struct view *source, nib_weight *common);
nib_status nib_cpu_build_weight(nib_context *context, const struct view *source,
                                const nib_weight *common, nib_weight **built);
bool nib_cpu_has_same_groups(const nib_weight *common, int64_t expert, const int32_t *g_idx);
nib_status nib_cpu_reserve_for_pack(nib_context *context, const struct pack_job *job);
nib_weight *nib_cpu_join_sections(const nib_weight *plan);
nib_status nib_cpu_pack(nib_context *context, const struct pack_job *job);
nib_status nib_cpu_read(nib_context *context, const struct pack_job *job);
void nib_cpu_read_order(const nib_weight *common, int64_t expert, int32_t *g_idx);
void nib_cpu_unpack(const nib_context *context, const struct unpack_job *job);

nib_status nib_cpu_matmul(nib_context *context, const struct product *product);
nib_status nib_cpu_matmul_shared(nib_context *context, const struct product *products, int count);
nib_status nib_cpu_mlp(nib_context *context, const struct moe *layer);
size_t nib_cpu_mlp_scratch(const nib_context *context, const struct moe *layer);
size_t nib_cpu_matmul_scratch(const nib_context *context, const nib_weight *weight, int64_t rows);

nib_status nib_cpu_route(nib_context *context, const nib_matrix *logits, const nib_routing *routing,
                         const nib_route_options *options);

nib_status nib_cpu_matmul_experts(nib_context *context, const struct product *product,
                                  const nib_routing *routing);
size_t nib_cpu_experts_scratch(const nib_context *context, const nib_weight *weight, int64_t tokens,
                               int64_t top_k);

nib_status nib_cpu_moe(nib_context *context, const struct moe *moe);
size_t nib_cpu_moe_scratch(const nib_context *context, const struct moe *moe);

nib_status nib_cpu_gather_rows(nib_context *context, const struct lookup *lookup);
nib_status nib_cpu_dequantize_rows(nib_context *context, const struct lookup *lookup);

nib_status nib_cpu_attention(nib_context *context, const struct attention *attention);

nib_status nib_cpu_repeat_heads(nib_context *context, const nib_heads *x, const nib_heads *y,
                                nib_head_order order);

nib_status nib_cpu_permute(nib_context *context, const struct permutation *permutation);
void nib_cpu_transpose(const nib_context *context, const struct transpose_job *asked);
size_t nib_cpu_reorder_scratch(const nib_context *context, const struct side *to);
void nib_cpu_reorder_columns(const nib_context *context, const struct permutation *permutation,
                             const int32_t *order, uint8_t *scratch);

extern const struct backend nib_cpu_backend;

#endif
