#include "rewrite/floats.h"

#include "format/format.h"
#include "rewrite/divisors.h"
#include "rewrite/expand.h"
#include "runtime/numbers.h"

static nib_status add_floats(struct job *job, const char *name, const char *suffix,
                             struct expansion expansion, const char *reason) {
    TRY(nib_add_expansion(job, nib_pool_print(&job->pool, "%s%s", name, suffix), expansion));
    nib_layer layer = {name,
                       "float",
                       expansion.dtype == NIB_F32 ? "f32" : "bf16",
                       expansion.experts,
                       expansion.matrix.rows * (expansion.up ? 2 : 1),
                       .columns = expansion.matrix.layer->columns};
    layer.bytes =
        dtype_bytes(expansion.dtype) * larger(layer.experts, 1) * layer.rows * layer.columns;
    return nib_add_float(job, &layer, reason);
}

nib_status nib_expand_layer(struct job *job, const nib_layer *layer, const char *reason) {
    nib_format format;
    TRY(nib_format_describe(job->context, layer->format, &format));
    struct expansion expansion = {
        whole_layer(layer), .divisors = reason ? NULL : nib_divisors_of(job->checkpoint, layer),
        .experts = layer->experts,
        .dtype = reason && format.scale != NIB_SCALE_E8M0 ? NIB_F32 : NIB_BF16,
        .transposed = nib_is_stored_transposed(job->checkpoint, layer)};
    bool is_module = !is_among(layer->name, "*_weight") &&
                     layer->tensors[NIB_CODES]->name[strlen(layer->name)] == '.' &&
                     !is_among(layer->name, "*.experts.gate_up_proj *.experts.down_proj");
    return add_floats(job, layer->name, is_module ? ".weight" : "", expansion, reason);
}

bool nib_is_restacked(const struct job *job, const nib_layer *layer) {
    const nib_layer *stack = layer->stack ? layer->stack : layer;
    return same(job->convention, "float") &&
           (!stack->members || nib_reads_only_stacks(job->checkpoint)) &&
           nib_find_projections(job->checkpoint, stack, &(struct projections){0});
}

// For a model whose loaders all read experts one by one.
static nib_status split(struct job *job, const nib_layer *stack) {
    struct list matrices = {0};
    TRY(nib_list_matrices(&job->pool, job->checkpoint, stack, &matrices));
    for (size_t i = 0; i < matrices.count; i++) {
        struct matrix matrix = ((struct matrix *)matrices.items)[i];
        TRY(add_floats(job, matrix.name, ".weight", (struct expansion){matrix, .dtype = NIB_BF16},
                       NULL));
    }
    return NIB_OK;
}

nib_status nib_restack(struct job *job, const nib_layer *stack) {
    if (!nib_reads_only_stacks(job->checkpoint) && nib_can_split(job->checkpoint, stack, true))
        return split(job, stack);
    struct projections all;
    if (!nib_find_projections(job->checkpoint, stack, &all) || stack == all.up) return NIB_OK;
    struct expansion expansion = {whole_layer(stack),
                                  .up = stack == all.gate ? all.up : NULL,
                                  .alternates = nib_alternates_gate_and_up(job->checkpoint),
                                  .experts = stack->experts,
                                  .dtype = NIB_BF16,
                                  .transposed = nib_is_stored_transposed(job->checkpoint, stack)};
    static const char *const NAMES[2][2] = {{"experts.down_proj", "experts.gate_up_proj"},
                                            {"output_linear", "input_linear"}};
    bool is_granite = is_model(job->checkpoint, "granitemoe granitemoeshared granitemoehybrid");
    const char *name = nib_pool_print(&job->pool, "%.*s%s", nib_experts_parent(stack->name),
                                      stack->name, NAMES[is_granite][expansion.up != NULL]);
    NEED(name);
    TRY(nib_add_stacked_bias(job, nib_pool_print(&job->pool, "%s_bias", name), expansion));
    return add_floats(job, name, is_granite ? ".weight" : "", expansion, NULL);
}
