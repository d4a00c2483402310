#include "rewrite/sensitivity.h"

#include "ops/arrays.h"
#include "rewrite/supplies.h"
#include "runtime/numbers.h"

#include <math.h>

enum { SAMPLED_WEIGHTS = 1 << 15, LEAST_ROWS = 32 };

struct measurement {
    struct probe probe;
    nib_rounding rounding;
    float *importance; // [K], the mean of the experts', with a largest value of 1; or NULL
    double scale;      // from the sums below, to the whole layer's in the unit of its importance
    double errors[MOST_ON_MENU], total; // of the sample: weighted sums of squares
};

// ---- Measuring -------------------------------------------------------------------------------

// Experts are sampled as one matrix. The sum of their importances gives each the part that it has
// in the loss.
static nib_status add_up_importance(struct job *job, const nib_layer *layer, double *sums) {
    for (int64_t i = 0; layer->members && i < layer->experts; i++)
        TRY(add_up_importance(job, layer->members[i], sums));
    const void *const *rows = NULL;
    if (!layer->members) TRY(nib_importance_for(job, layer, &rows));
    for (int64_t expert = 0; rows && expert < larger(layer->experts, 1); expert++)
        for (int64_t k = 0; rows[expert] && k < layer->columns; k++)
            sums[k] += float_in(rows[expert], k);
    return NIB_OK;
}

static nib_status find_importance(struct job *job, struct measurement *measurement) {
    const nib_layer *layer = measurement->probe.layer;
    double *sums = nib_pool_take(&job->pool, (size_t)layer->columns, sizeof *sums), largest = 0;
    NEED(sums);
    TRY(add_up_importance(job, layer, sums));
    for (int64_t k = 0; k < layer->columns; k++) largest = fmax(largest, sums[k]);
    if (largest == 0) return NIB_OK;
    NEED(measurement->importance = nib_pool_take(&job->pool, (size_t)layer->columns, 4));
    for (int64_t k = 0; k < layer->columns; k++)
        measurement->importance[k] = (float)(sums[k] / largest);
    if (!job->imatrix) measurement->scale = largest;
    return NIB_OK;
}

// One row from each of some equal runs, at a place that does not fall in step with the heads.
static nib_status read_sample(nib_context *context, const nib_layer *layer,
                              const nib_matrix *sample) {
    int64_t all = larger(layer->experts, 1) * layer->rows;
    for (int64_t i = 0; i < sample->rows; i++) {
        int64_t first = i * all / sample->rows, length = (i + 1) * all / sample->rows - first;
        int64_t chosen = first + (int64_t)((uint32_t)(i + 1) * 2654435761U >> 8) % length;
        int64_t expert = chosen / layer->rows, row = chosen % layer->rows;
        nib_part part = {.rows = {row, row + 1}};
        if (layer->experts) part.experts = (nib_range){expert, expert + 1};
        nib_matrix one = rows_of(*sample, i, 1);
        TRY(nib_layer_expand(context, layer, &part, &one));
        nib_release_expert(layer, expert);
    }
    return NIB_OK;
}

// `less` may be NULL.
static double sum_of_squares(const nib_matrix *values, const float *less, const float *importance) {
    double sum = 0;
    for (int64_t row = 0, i = 0; row < values->rows; row++)
        for (int64_t k = 0; k < values->columns; k++, i++) {
            double value = (double)((const float *)values->data)[i] - (less ? less[i] : 0);
            sum += value * value * (importance ? importance[k] : 1);
        }
    return sum;
}

static nib_status round_trip(struct worker *worker, const struct measurement *measurement,
                             const char *format, const nib_matrix *sample,
                             const nib_matrix *decoded) {
    nib_context *context = worker->context;
    nib_matrix importance = {measurement->importance, NIB_F32, 1, sample->columns, 0};
    nib_quantize_options options = {sizeof options, measurement->rounding,
                                    .importance = importance.data ? &importance : NULL};
    worker->band.quantized = (nib_quantized){format, sample->rows, sample->columns,
                                             .scale_dtype = float_dtype(measurement->probe.layer)};
    TRY(nib_place_band(context, &worker->band));
    TRY(nib_quantize(context, sample, &worker->band.quantized, &options));
    return nib_dequantize(context, &worker->band.quantized, decoded);
}

static nib_status measure(struct worker *worker, struct piece *piece) {
    struct measurement *own = piece->subject;
    const nib_layer *layer = own->probe.layer;
    int64_t rows = smaller(round_up(divide_up(SAMPLED_WEIGHTS, layer->columns), LEAST_ROWS),
                           larger(layer->experts, 1) * layer->rows);
    nib_matrix sample = {NULL, NIB_F32, rows, layer->columns, layer->columns}, decoded = sample;
    NEED(sample.data = nib_worker_take(worker, 4 * rows * layer->columns));
    NEED(decoded.data = nib_worker_take(worker, 4 * rows * layer->columns));
    TRY(read_sample(worker->context, layer, &sample));
    own->scale *= (double)layer->rows / (double)rows;
    own->total = sum_of_squares(&sample, NULL, own->importance);
    if (!isfinite(own->total))
        return FAIL_IN(worker->context, layer->name, NIB_BAD_FILE, NOT_FINITE);
    for (size_t i = 0; i < own->probe.menu->count; i++) {
        TRY(nib_blame_on(worker->context, layer->name,
                         round_trip(worker, own, own->probe.menu->formats[i], &sample, &decoded)));
        own->errors[i] = sum_of_squares(&decoded, sample.data, own->importance);
    }
    return NIB_OK;
}

// Lets the caller cancel. The work that it counts has not begun.
static bool keep_waiting(void *state, int64_t done, int64_t total) {
    const nib_rewrite_options *options = state;
    (void)done;
    return !options->progress || options->progress(options->progress_state, 0, total);
}

// ---- Comparing layers ------------------------------------------------------------------------

// An imatrix tells a layer's inputs apart, but not the layers. These are what the same relative
// error costs in each kind of output, by the Fisher information of SmolLM2-135M.
static const struct {
    const char *names;
    double cost, in_outer_block, in_last_block; // outer: the first one, and the last but one
} KINDS[] = {
    {"*.attn_q *.attn_q_b *.q_proj *.q_b_proj *.attn_output *.o_proj", 0.45, 0.45, 0.45},
    {"*.attn_k *.k_proj", 0.75, 0.75, 0.75},
    {"*.attn_v *.v_proj", 1.3, 1.3, 1.3},
    {"*.ffn_gate* *.gate_proj *.w1", 0.75, 1.2, 3},
    {"*.ffn_up* *.up_proj *.w3", 1.1, 2.2, 8},
    {"*.ffn_down* *.down_proj *.w2", 1.3, 4, 10},
    {"*", 2, 2.5, 4}, // most others are several of these, joined
};

struct outline {
    double blocks;
    bool has_head;
};

// Counting from 1.
static double block_of(const nib_layer *layer) {
    return 1 + (double)strtol(layer->name + strcspn(layer->name, "0123456789"), NULL, 10);
}

static struct outline outline_of(const nib_checkpoint *checkpoint) {
    struct outline outline = {.blocks = 1};
    for (size_t i = 0; i < nib_checkpoint_layer_count(checkpoint); i++) {
        const nib_layer *layer = nib_checkpoint_layer_at(checkpoint, i);
        outline.has_head |= is_among(layer->name, "output *lm_head");
        if (!layer->in_tower) outline.blocks = fmax(outline.blocks, block_of(layer));
    }
    return outline;
}

// A block's part in the result falls as there are more of them, and that of the head does not.
static double cost_of(const nib_layer *layer, struct outline model) {
    static const double HEAD = 3, EMBEDDING = 0.2;
    if (layer->role == NIB_LAYER_HEAD) return HEAD * model.blocks;
    if (layer->role == NIB_LAYER_EMBEDDING)
        return (model.has_head ? EMBEDDING : HEAD) * model.blocks;
    size_t kind = 0;
    while (!is_among(layer->name, KINDS[kind].names)) kind++;
    double block = block_of(layer);
    if (block == model.blocks) return KINDS[kind].in_last_block;
    return block == 1 || block == model.blocks - 1 ? KINDS[kind].in_outer_block : KINDS[kind].cost;
}

// For these formats, llama.cpp's CPU code rounds the inputs in blocks of 256, not 32. In
// SmolLM2-135M that adds about as much as this relative squared error in the weights, which is near
// q6_k's own.
static double input_error_of(const char *format) {
    return is_among(format, "q?_k iq4_xs") ? 2.5e-4 : 0;
}

static void add_losses(const struct job *job, const struct measurement *all, size_t count) {
    struct outline model = outline_of(job->checkpoint);
    double energy = 0, cost = 0;
    // Layers without an importance of their own are put on the scale of those that have one.
    for (const struct measurement *one = all; one < all + count; one++) {
        energy += one->scale * one->total;
        if (one->scale > 0) cost += cost_of(one->probe.layer, model);
    }
    double unit = energy > 0 ? energy / cost : 1;
    for (const struct measurement *one = all; one < all + count; one++) {
        if (one->total == 0) continue;
        double scale =
            one->scale > 0 ? one->scale : unit * cost_of(one->probe.layer, model) / one->total;
        for (size_t i = 0; i < one->probe.menu->count; i++)
            one->probe.losses[i] +=
                scale * (one->errors[i] + one->total * input_error_of(one->probe.menu->formats[i]));
    }
}

nib_status nib_predict_losses(struct job *job, const struct list *probes) {
    if (!probes->count) return NIB_OK;
    struct measurement *all = nib_pool_take(&job->pool, probes->count, sizeof *all);
    struct list pieces = {0};
    NEED(all);
    for (size_t i = 0; i < probes->count; i++) {
        all[i] =
            (struct measurement){((struct probe *)probes->items)[i], .rounding = job->rounding};
        TRY(find_importance(job, &all[i]));
        NEED(APPEND(&job->pool, &pieces, struct piece, measure, &all[i],
                    .bytes = all[i].probe.layer->bytes));
    }
    TRY(nib_run_pieces(job->context, &pieces, keep_waiting, &job->options));
    add_losses(job, all, probes->count);
    return NIB_OK;
}
