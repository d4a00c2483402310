#include "trial.h"

#include "output.h"

#include <math.h>
#include <stdlib.h>

enum { USUAL_EXPERTS = 5, USUAL_TOP_K = 3 };

// What a shard leaves out before it: odd, so that it begins within a byte and within a block.
enum { CUT_ROWS = 101, CUT_COLUMNS = 75 };

static int64_t expert_count(const struct scenario *scenario) {
    return scenario->experts ? scenario->experts : USUAL_EXPERTS;
}

// Deals each expert's inputs to the groups at random, which leaves the groups uneven.
static int32_t *deal_groups(uint64_t *seed, struct layer *layer) {
    nib_quantized *quantized = &layer->quantized;
    int32_t *g_idx = allocate(quantized->experts, quantized->columns, sizeof *g_idx);
    for (int64_t i = 0; i < quantized->experts * quantized->columns; i++)
        g_idx[i] = (int32_t)random_below(seed, layer->sizes.scale_columns);
    quantized->g_idx = g_idx;
    quantized->g_idx_stride = quantized->columns;
    return g_idx;
}

static void add_layer(nib_context *context, const char *format, uint64_t *seed, struct trial *trial,
                      int index, int64_t rows, int64_t columns) {
    const struct scenario *scenario = trial->scenario;
    int64_t experts = scenario->operation == MATMUL ? 1 : expert_count(scenario);
    nib_range row_range = {0, rows};
    nib_range column_range = {0, columns};
    if (scenario->shard) {
        row_range = (nib_range){CUT_ROWS, CUT_ROWS + rows};
        column_range = (nib_range){CUT_COLUMNS, CUT_COLUMNS + columns};
    }
    // Outputs of a few units reach the bends and clamps of every activation.
    nib_matrix weights = gaussian_matrix(seed, scenario->dtype, experts * row_range.end,
                                         column_range.end, 3 / sqrt((double)columns));
    struct layer *whole = &trial->wholes[index];
    *whole = new_layer(context, format, &weights, experts);
    quantize_layer(context, whole, &weights, NIB_ROUNDING_DEFAULT);
    free(weights.data);

    struct layer *layer = &trial->problem.layers[index];
    *layer = scenario->shard ? shard_layer(context, whole, row_range, column_range) : *whole;
    if (scenario->act_order) trial->g_idx[index] = deal_groups(seed, layer);
    if (scenario->bias)
        trial->problem.biases[index] = gaussian_matrix(seed, scenario->dtype, experts, rows, 1);
}

// Routes at random, and then has some slots skipped and some repeated.
static nib_routing awkward_routing(nib_context *context, const struct scenario *scenario,
                                   uint64_t *seed) {
    int64_t tokens = scenario->rows, experts = expert_count(scenario);
    int64_t top_k = scenario->top_k ? scenario->top_k : USUAL_TOP_K;
    nib_matrix logits = gaussian_matrix(seed, NIB_F32, tokens, experts, 1);
    nib_routing routing = new_routing(context, &logits, top_k);
    free(logits.data);
    for (int64_t i = 4; i + 4 < tokens * top_k; i += 11) {
        routing.ids[i] = i % 2 ? -1 : (int32_t)experts;
        routing.weights[i] = NAN;
        routing.ids[i + 4] = routing.ids[i + 3];
    }
    return routing;
}

static void add_outliers(const nib_matrix *x) {
    for (int64_t i = 5; i < x->rows * x->columns; i += 19)
        store_float(x->data, x->dtype, i, 1e4 * load_float(x->data, x->dtype, i));
}

bool suits_format(const struct scenario *scenario, const nib_format *format) {
    return !scenario->act_order ||
           (is_integer(format) && format->block_columns && format->scale == NIB_SCALE_FLOAT);
}

struct trial new_trial(nib_context *context, const struct scenario *scenario, const char *format,
                       uint64_t *seed) {
    struct trial trial = {.scenario = scenario};
    trial.problem = (struct problem){
        .operation = scenario->operation,
        .x = gaussian_matrix(seed, scenario->dtype, scenario->rows, scenario->inputs, 1),
        .activation = scenario->activation,
        .interleaved = scenario->interleaved,
        .weight_on_input = scenario->weight_on_input,
        .has_outliers = scenario->outliers,
    };
    if (scenario->outliers) add_outliers(&trial.problem.x);
    if (scenario->operation != MATMUL)
        trial.problem.routing = awkward_routing(context, scenario, seed);

    bool gated = scenario->operation == MOE && scenario->activation != NIB_RELU2;
    add_layer(context, format, seed, &trial, 0, (gated ? 2 : 1) * scenario->outputs,
              scenario->inputs);
    if (scenario->operation == MOE)
        add_layer(context, format, seed, &trial, 1, scenario->inputs, scenario->outputs);
    return trial;
}

void free_trial(nib_context *context, struct trial *trial) {
    for (int i = 0; i < layer_count(&trial->problem); i++) {
        nib_quantized_release(context, &trial->wholes[i].quantized);
        free(trial->g_idx[i]);
        free(trial->problem.biases[i].data);
    }
    free_routing(&trial->problem.routing);
    free(trial->problem.x.data);
}

void add_extremes(const nib_matrix *weights) {
    static const double ROW_FACTORS[] = {0, -0.0, 1e-42, 1e-38, 1e-7, 1e4, 1e37};
    static const double LONE_VALUES[] = {NAN, INFINITY, -INFINITY, 6e4};
    int64_t at = 0;
    for (size_t i = 0; i < COUNT(ROW_FACTORS); i++)
        for (int64_t k = 0; k < weights->columns; k++, at++)
            store_float(weights->data, weights->dtype, at,
                        ROW_FACTORS[i] * load_float(weights->data, weights->dtype, at));
    for (size_t i = 0; i < COUNT(LONE_VALUES); i++, at += weights->columns + 37)
        store_float(weights->data, weights->dtype, at, LONE_VALUES[i]);
}
