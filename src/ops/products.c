// The dense products, the expert product and the fused layers.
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

// Fills in the x and y of a product that has its weight.
static nib_status check_dense(nib_context *context, const nib_matrix *x, const nib_matrix *y,
                              struct product *product) {
    const nib_weight *weight = product->weight;
    TRY(nib_check_matrix(context, "x", x, ANY, weight->columns, &product->x));
    TRY(nib_check_matrix(context, "y", y, x->rows, weight->rows, &product->y));
    return check_inputs_apart(context, &product->y, product);
}

static nib_status check_dense_weight(nib_context *context, const nib_weight *weight) {
    TRY(check_weight(context, "weight", weight));
    REQUIRE(context, weight->experts == 1,
            "the weight has %" PRId64 " experts, which need the expert product", weight->experts);
    return NIB_OK;
}

nib_status nib_matmul(nib_context *context, const nib_weight *weight, const nib_matrix *x,
                      const nib_matrix *y, const nib_matmul_options *options) {
    REQUIRE_CONTEXT(context);
    struct product product;
    nib_matrix bias;
    TRY(check_dense_weight(context, weight));
    TRY(read_matmul_options(context, weight, options, &bias, &product));
    TRY(check_dense(context, x, y, &product));
    return x->rows ? context->backend->matmul(context, &product) : NIB_OK;
}

static nib_status check_projection(nib_context *context, const nib_projection *projection,
                                   const nib_matrix *x, nib_precision precision, nib_matrix *bias,
                                   struct product *product) {
    TRY(check_dense_weight(context, projection->weight));
    TRY(check_product(context, projection->weight, precision, "bias", projection->bias, bias,
                      product));
    return check_dense(context, x, &projection->y, product);
}

// No projection may write what another reads or writes.
static nib_status check_projections(nib_context *context, const nib_projection *projections,
                                    size_t count, const nib_matrix *x, nib_precision precision) {
    struct product product, other;
    nib_matrix bias, other_bias;
    for (size_t i = 0; i < count; i++) {
        TRY(check_projection(context, &projections[i], x, precision, &bias, &product));
        for (size_t j = 0; j < i; j++) {
            TRY(check_projection(context, &projections[j], x, precision, &other_bias, &other));
            struct region written = matrix_region("another y", &other.y);
            TRY(nib_check_apart(context, matrix_region("y", &product.y), &written, 1));
            TRY(check_inputs_apart(context, &product.y, &other));
            TRY(check_inputs_apart(context, &other.y, &product));
        }
    }
    return NIB_OK;
}

nib_status nib_matmul_shared(nib_context *context, const nib_projection *projections, size_t count,
                             const nib_matrix *x, nib_precision precision) {
    enum { MOST_PROJECTIONS = 64 }; // every pair is checked
    REQUIRE_CONTEXT(context);
    REQUIRE_POINTER(context, projections);
    TRY(nib_check_count(context, "count", (int64_t)count, 1, MOST_PROJECTIONS));
    TRY(check_projections(context, projections, count, x, precision));
    if (!x->rows) return NIB_OK;

    // So that memory cannot run out once the first outputs are written.
    const struct backend *backend = context->backend;
    int at_once = backend->matmul_shared ? MOST_SHARED : 1;
    for (size_t i = 0; count > (size_t)at_once && i < count; i++)
        TRY(nib_reserve_scratch(context,
                                backend->matmul_scratch(context, projections[i].weight, x->rows)));
    for (size_t done = 0; done < count;) {
        struct product products[MOST_SHARED];
        nib_matrix biases[MOST_SHARED];
        int taken = 0;
        for (; taken < at_once && done < count; taken++, done++)
            TRY(check_projection(context, &projections[done], x, precision, &biases[taken],
                                 &products[taken]));
        TRY(backend->matmul_shared ? backend->matmul_shared(context, products, taken)
                                   : backend->matmul(context, products));
    }
    return NIB_OK;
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

static nib_status check_gating(nib_context *context, int64_t gate_up_rows, const nib_weight *down,
                               const nib_moe_options *options, struct gating *gating) {
    REQUIRE(context, (unsigned)options->activation <= NIB_RELU2, "unknown activation %d",
            (int)options->activation);
    bool gated = options->activation != NIB_RELU2;
    REQUIRE(context, gate_up_rows == (gated ? 2 : 1) * down->columns,
            "gate_up has %" PRId64 " rows; expected %" PRId64 ", %s down's columns", gate_up_rows,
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

// Fills in the x and y of a layer that has its products. `slots` are the routing's regions.
static nib_status check_layer(nib_context *context, const nib_matrix *x, const nib_matrix *y,
                              const struct region slots[2], struct moe *layer) {
    int64_t hidden = layer->down.weight->rows;
    int64_t tokens = layer->routing.top_k ? layer->routing.tokens : ANY;
    TRY(nib_check_matrix(context, "x", x, tokens, hidden, &layer->gate_up.x));
    TRY(nib_check_matrix(context, "y", y, x->rows, hidden, &layer->down.y));
    TRY(check_expert_map(context, layer));
    TRY(check_inputs_apart(context, &layer->down.y, &layer->gate_up));
    if (layer->up.weight) TRY(check_inputs_apart(context, &layer->down.y, &layer->up));
    TRY(check_inputs_apart(context, &layer->down.y, &layer->down));
    return nib_check_apart(context, matrix_region("y", &layer->down.y), slots, 2);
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
    TRY(check_gating(context, gate_up->rows, down, &chosen, &gating));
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
    TRY(check_layer(context, x, y, slots, &moe));
    return routing->tokens ? context->backend->mlp(context, &moe) : NIB_OK;
}

static nib_status check_gate(nib_context *context, const nib_weight *gate, const nib_weight *up,
                             const nib_mlp_options *options) {
    REQUIRE(context, gate || !options->gate_bias, "gate_bias is given, but gate is NULL");
    if (!gate) return NIB_OK;
    TRY(check_weight(context, "gate", gate));
    REQUIRE(context, options->activation != NIB_RELU2, "gate is given, but relu2 has none");
    REQUIRE(context,
            gate->experts == up->experts && gate->rows == up->rows && gate->columns == up->columns,
            "gate is [%" PRId64 ", %" PRId64 ", %" PRId64 "], but up is [%" PRId64 ", %" PRId64
            ", %" PRId64 "]",
            gate->experts, gate->rows, gate->columns, up->experts, up->rows, up->columns);
    return NIB_OK;
}

nib_status nib_mlp(nib_context *context, const nib_weight *gate, const nib_weight *up,
                   const nib_weight *down, const nib_matrix *x, const nib_routing *routing,
                   const nib_matrix *y, const nib_mlp_options *options) {
    REQUIRE_CONTEXT(context);
    nib_mlp_options chosen;
    struct gating gating;
    struct region slots[2] = {0};
    TRY(read_options(context, options, &chosen, sizeof chosen));
    TRY(check_weight(context, "up", up));
    TRY(check_pair(context, up, down));
    TRY(check_gate(context, gate, up, &chosen));
    nib_moe_options as_moe = {.activation = chosen.activation, .swiglu = chosen.swiglu};
    TRY(check_gating(context, (gate ? 2 : 1) * up->rows, down, &as_moe, &gating));
    REQUIRE(context, routing || up->experts == 1,
            "routing is NULL, but the weights have %" PRId64 " experts", up->experts);
    if (routing) TRY(nib_check_routing(context, routing, true, slots));

    struct moe layer = {.routing = routing ? *routing : (nib_routing){0}};
    nib_matrix gate_bias, up_bias, down_bias;
    if (gate)
        TRY(check_product(context, gate, chosen.precision, "gate_bias", chosen.gate_bias,
                          &gate_bias, &layer.gate_up));
    TRY(check_product(context, up, chosen.precision, "up_bias", chosen.up_bias, &up_bias,
                      gate ? &layer.up : &layer.gate_up));
    TRY(check_product(context, down, chosen.precision, "down_bias", chosen.down_bias, &down_bias,
                      &layer.down));
    layer.down.gating = &gating;
    TRY(check_layer(context, x, y, slots, &layer));
    layer.routing.tokens = x->rows;
    return x->rows ? context->backend->mlp(context, &layer) : NIB_OK;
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
    return nib_mlp_scratch_size(context, NULL, gate_up, down, tokens, top_k, bytes);
}

nib_status nib_mlp_scratch_size(nib_context *context, const nib_weight *gate, const nib_weight *up,
                                const nib_weight *down, int64_t tokens, int64_t top_k,
                                size_t *bytes) {
    TRY(check_query(context, up, tokens, top_k ? top_k : 1, bytes));
    TRY(check_pair(context, up, down));
    TRY(check_gate(context, gate, up, &(nib_mlp_options){0}));
    struct moe layer = {.gate_up.weight = gate ? gate : up,
                        .up.weight = gate ? up : NULL,
                        .down.weight = down,
                        .routing = {.tokens = tokens, .top_k = top_k}};
    *bytes = context->backend->mlp_scratch(context, &layer);
    return NIB_OK;
}
