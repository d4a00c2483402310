// The dense product, the expert product and the fused MoE layer.
#include "ops/checks.h"

#include <math.h>

static const nib_swiglu GPT_OSS_SWIGLU = {1.702f, 7, 1};

// Fills in a product's weight, precision and bias. `bias` is where the checked bias is kept.
static nib_status check_product(nib_context *context, const nib_weight *weight,
                                nib_precision precision, const char *bias_name,
                                const nib_matrix *given_bias, nib_matrix *bias,
                                struct product *product) {
    REQUIRE(context, (unsigned)precision <= NIB_FAST,
            "precision is %d; expected NIB_ACCURATE or NIB_FAST", (int)precision);
    if (given_bias)
        TRY(nib_check_matrix(context, bias_name, given_bias, weight->experts, weight->rows, bias));
    *product = (struct product){
        .weight = weight, .precision = precision, .bias = given_bias ? bias : NULL};
    return NIB_OK;
}

static nib_status read_matmul_options(nib_context *context, const nib_weight *weight,
                                      const nib_matmul_options *options, nib_matrix *bias,
                                      struct product *product) {
    TRY(check_weight(context, "weight", weight));
    nib_matmul_options chosen;
    TRY(read_options(context, options, &chosen, sizeof chosen));
    return check_product(context, weight, chosen.precision, "bias", chosen.bias, bias, product);
}

static nib_status check_inputs_apart(nib_context *context, const nib_matrix *y,
                                     const struct product *product) {
    struct region inputs[] = {matrix_region("x", &product->x),
                              matrix_region("the bias", product->bias),
                              weight_region(product->weight)};
    return nib_check_apart(context, matrix_region("y", y), inputs, COUNT(inputs));
}

nib_status nib_matmul(nib_context *context, const nib_weight *weight, const nib_matrix *x,
                      const nib_matrix *y, const nib_matmul_options *options) {
    REQUIRE_CONTEXT(context);
    REQUIRE(context, !weight || weight->experts == 1,
            "the weight has %" PRId64 " experts, which need the expert product", weight->experts);
    struct product product;
    nib_matrix bias;
    TRY(read_matmul_options(context, weight, options, &bias, &product));
    TRY(nib_check_matrix(context, "x", x, ANY, weight->columns, &product.x));
    TRY(nib_check_matrix(context, "y", y, x->rows, weight->rows, &product.y));
    TRY(check_inputs_apart(context, &product.y, &product));
    return x->rows ? context->backend->matmul(context, &product) : NIB_OK;
}

nib_status nib_matmul_experts(nib_context *context, const nib_weight *weight, const nib_matrix *x,
                              const nib_routing *routing, const nib_matrix *y,
                              const nib_matmul_options *options) {
    REQUIRE_CONTEXT(context);
    struct product product;
    nib_matrix bias;
    struct region slots[2];
    TRY(read_matmul_options(context, weight, options, &bias, &product));
    TRY(nib_check_routing(context, routing, false, slots));
    int64_t slot_count = routing->tokens * routing->top_k;
    TRY(nib_check_matrix(context, "x", x, ANY, weight->columns, &product.x));
    REQUIRE(context, x->rows == routing->tokens || x->rows == slot_count,
            "x has %" PRId64 " rows; expected %" PRId64 ", one per token, or %" PRId64
            ", one per slot",
            x->rows, routing->tokens, slot_count);
    TRY(nib_check_matrix(context, "y", y, slot_count, weight->rows, &product.y));
    TRY(check_inputs_apart(context, &product.y, &product));
    TRY(nib_check_apart(context, matrix_region("y", &product.y), slots, 1));
    return slot_count ? context->backend->matmul_experts(context, &product, routing) : NIB_OK;
}

static nib_status check_pair(nib_context *context, const nib_weight *gate_up,
                             const nib_weight *down) {
    TRY(check_weight(context, "gate_up", gate_up));
    TRY(check_weight(context, "down", down));
    REQUIRE(context, gate_up->experts == down->experts,
            "gate_up has %" PRId64 " experts, but down has %" PRId64, gate_up->experts,
            down->experts);
    REQUIRE(context, down->rows == gate_up->columns,
            "down has %" PRId64 " rows, but gate_up has %" PRId64
            " columns; both are the hidden size",
            down->rows, gate_up->columns);
    return NIB_OK;
}

static nib_status check_gating(nib_context *context, const nib_weight *gate_up,
                               const nib_weight *down, const nib_moe_options *options,
                               struct gating *gating) {
    REQUIRE(context, (unsigned)options->activation <= NIB_RELU2, "unknown activation %d",
            (int)options->activation);
    bool gated = options->activation != NIB_RELU2;
    REQUIRE(context, gate_up->rows == (gated ? 2 : 1) * down->columns,
            "gate_up has %" PRId64 " rows; expected %" PRId64 ", %s down's columns", gate_up->rows,
            (gated ? 2 : 1) * down->columns, gated ? "twice" : "with no gate as many as");
    REQUIRE(context, gated || !options->interleaved, "interleaved is set, but relu2 has no gate");
    REQUIRE(context, !options->swiglu || options->activation == NIB_CLAMPED_SWIGLU,
            "swiglu's constants are given, but activation %d is not the clamped SwiGLU",
            (int)options->activation);
    nib_swiglu swiglu = options->swiglu ? *options->swiglu : GPT_OSS_SWIGLU;
    REQUIRE(context, isfinite(swiglu.alpha) && isfinite(swiglu.beta) && swiglu.limit > 0,
            "swiglu has alpha %g, limit %g and beta %g; the limit must be positive and the others "
            "finite",
            (double)swiglu.alpha, (double)swiglu.limit, (double)swiglu.beta);
    *gating = (struct gating){options->activation, swiglu, options->interleaved};
    return NIB_OK;
}

static nib_status check_expert_map(nib_context *context, const struct moe *moe) {
    if (!moe->expert_map) {
        REQUIRE(context, !moe->global_experts,
                "global_experts is %" PRId64 ", but expert_map is NULL", moe->global_experts);
        return NIB_OK;
    }
    TRY(nib_check_count(context, "global_experts", moe->global_experts, 1, MOST_EXPERTS));
    int64_t experts = moe->down.weight->experts;
    for (int64_t id = 0; id < readable(context, moe->expert_map, moe->global_experts); id++)
        REQUIRE(context, moe->expert_map[id] >= -1 && moe->expert_map[id] < experts,
                "expert_map[%" PRId64 "] is %" PRId32 "; expected -1 or one of the %" PRId64
                " local experts",
                id, moe->expert_map[id], experts);
    struct region map = array_region("expert_map", moe->expert_map, moe->global_experts * 4);
    return nib_check_apart(context, matrix_region("y", &moe->down.y), &map, 1);
}

nib_status nib_moe(nib_context *context, const nib_weight *gate_up, const nib_weight *down,
                   const nib_matrix *x, const nib_routing *routing, const nib_matrix *y,
                   const nib_moe_options *options) {
    REQUIRE_CONTEXT(context);
    nib_moe_options chosen;
    struct gating gating;
    struct region slots[2];
    TRY(read_options(context, options, &chosen, sizeof chosen));
    TRY(check_pair(context, gate_up, down));
    TRY(check_gating(context, gate_up, down, &chosen, &gating));
    TRY(nib_check_routing(context, routing, true, slots));

    struct moe moe = {.routing = *routing,
                      .weight_on_input = chosen.weight_on_input,
                      .expert_map = chosen.expert_map,
                      .global_experts = chosen.global_experts};
    nib_matrix gate_up_bias, down_bias;
    TRY(check_product(context, gate_up, chosen.precision, "gate_up_bias", chosen.gate_up_bias,
                      &gate_up_bias, &moe.gate_up));
    TRY(check_product(context, down, chosen.precision, "down_bias", chosen.down_bias, &down_bias,
                      &moe.down));
    moe.down.gating = &gating;
    TRY(nib_check_matrix(context, "x", x, routing->tokens, gate_up->columns, &moe.gate_up.x));
    TRY(nib_check_matrix(context, "y", y, routing->tokens, down->rows, &moe.down.y));
    TRY(check_expert_map(context, &moe));
    TRY(check_inputs_apart(context, &moe.down.y, &moe.gate_up));
    TRY(check_inputs_apart(context, &moe.down.y, &moe.down));
    TRY(nib_check_apart(context, matrix_region("y", &moe.down.y), slots, COUNT(slots)));
    return routing->tokens ? context->backend->moe(context, &moe) : NIB_OK;
}

// ---- Scratch sizes ---------------------------------------------------------------------------

static nib_status check_query(nib_context *context, const nib_weight *weight, int64_t rows,
                              int64_t top_k, const size_t *bytes) {
    REQUIRE_CONTEXT(context);
    TRY(check_weight(context, "weight", weight));
    REQUIRE_POINTER(context, bytes);
    TRY(nib_check_count(context, "the number of rows or tokens", rows, 0, INT64_MAX));
    return nib_check_count(context, "top_k", top_k, 1, MOST_EXPERTS);
}

nib_status nib_matmul_scratch_size(nib_context *context, const nib_weight *weight, int64_t rows,
                                   size_t *bytes) {
    TRY(check_query(context, weight, rows, 1, bytes));
    *bytes = context->backend->matmul_scratch(context, weight, rows);
    return NIB_OK;
}

nib_status nib_matmul_experts_scratch_size(nib_context *context, const nib_weight *weight,
                                           int64_t tokens, int64_t top_k, size_t *bytes) {
    TRY(check_query(context, weight, tokens, top_k, bytes));
    *bytes = context->backend->experts_scratch(context, weight, tokens, top_k);
    return NIB_OK;
}

nib_status nib_moe_scratch_size(nib_context *context, const nib_weight *gate_up,
                                const nib_weight *down, int64_t tokens, int64_t top_k,
                                size_t *bytes) {
    TRY(check_query(context, gate_up, tokens, top_k, bytes));
    TRY(check_pair(context, gate_up, down));
    *bytes = context->backend->moe_scratch(context, gate_up, down, tokens, top_k);
    return NIB_OK;
}
