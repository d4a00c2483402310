#include "workload.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { SAMPLED_TOKENS = 67, SAMPLED_EXPERTS = 5 };

static uint64_t seed = 1;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// ---- Repeating a sample ------------------------------------------------------------------------

// Fills the rest of the device's memory with repeats of its first `period` bytes.
static void repeat_bytes(char *device, int64_t period, int64_t bytes) {
    for (; period < bytes; period *= 2)
        queue_copy(device + period, device, (size_t)least(period, bytes - period));
}

nib_matrix repeat_on_device(const nib_matrix *sample, int64_t rows) {
    nib_matrix device = new_device_matrix(sample->dtype, rows, sample->columns, COMPACT);
    int64_t bytes = (int64_t)matrix_bytes(&device);
    int64_t period = least((int64_t)matrix_bytes(sample), bytes);
    copy_to_device(device.data, sample->data, (size_t)period);
    repeat_bytes(device.data, period, bytes);
    return device;
}

struct layer new_device_layer(nib_context *cpu, const struct layer *sample, int64_t experts,
                              int64_t rows) {
    struct layer layer = *sample;
    layer.quantized.experts = experts;
    layer.quantized.rows = rows;
    must(cpu, nib_quantized_sizes(cpu, &layer.quantized, &layer.sizes));
    layer.quantized = new_device_planes(&layer, COMPACT);
    return layer;
}

static void repeat_planes(const struct layer *sample, const struct layer *layer) {
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane_extent extent = layer->sizes.planes[role];
        if (!extent.entry) continue;
        const char *host = nib_quantized_plane(&sample->quantized, role).data;
        char *device = nib_quantized_plane(&layer->quantized, role).data;
        int64_t period = sample->sizes.planes[role].rows * extent.row_bytes;
        int64_t bytes = extent.rows * extent.row_bytes; // of one expert
        for (int64_t expert = 0; expert < sample->quantized.experts; expert++) {
            copy_to_device(device + expert * bytes, host + expert * period, (size_t)period);
            repeat_bytes(device + expert * bytes, period, bytes);
        }
        repeat_bytes(device, sample->quantized.experts * bytes, layer->quantized.experts * bytes);
    }
}

// ---- Loading -----------------------------------------------------------------------------------

// Every call ends with the same token, so that one reference serves all counts of rows.
static int64_t checked_token(const struct workload *work) {
    return (work->scenario.rows - 1) % work->sampled.rows;
}

static void route_tokens(nib_context *cpu, struct workload *work) {
    const struct scenario *scenario = &work->scenario;
    nib_matrix logits = gaussian_matrix(&seed, NIB_F32, scenario->rows, scenario->experts, 1);
    nib_routing routing = new_routing(cpu, &logits, scenario->top_k);
    free(logits.data);
    work->routing = routing;
    work->device.routing = routing_to_device(&routing);

    const nib_routing *sampled = &work->sample.problem.routing;
    for (int64_t slot = 0; slot < scenario->top_k; slot++) {
        int64_t from = (scenario->rows - 1) * scenario->top_k + slot;
        int64_t to = checked_token(work) * scenario->top_k + slot;
        sampled->ids[to] = routing.ids[from] % SAMPLED_EXPERTS;
        sampled->weights[to] = routing.weights[from];
    }
}

static void load_layers(nib_context *cpu, struct workload *work) {
    const struct problem *sample = &work->sample.problem;
    int64_t experts = sample->operation == MATMUL ? 1 : work->scenario.experts;
    for (int i = 0; i < layer_count(sample); i++) {
        const struct layer *source = &sample->layers[i];
        struct layer *layer = &work->device.layers[i];
        int64_t rows = sample->operation == MOE ? source->quantized.rows : work->scenario.outputs;
        *layer = new_device_layer(cpu, source, experts, rows);
        repeat_planes(source, layer);
        work->bytes += (size_t)layer->sizes.total_bytes;
        if (sample->biases[i].data)
            work->device.biases[i] = repeat_on_device(&sample->biases[i], experts);
    }
}

void load_workload(nib_context *cpu, nib_context *gpu, struct workload *work, const char *format,
                   struct scenario scenario) {
    memset(work, 0, sizeof *work);
    work->scenario = work->sampled = scenario;
    work->sampled.rows = least(scenario.rows, SAMPLED_TOKENS);
    work->sampled.experts = SAMPLED_EXPERTS;
    // The fused layer's second product sums over the outputs of its first, so it keeps them all.
    if (scenario.operation != MOE) work->sampled.outputs = least(scenario.outputs, SAMPLED_OUTPUTS);
    work->sample = new_trial(cpu, &work->sampled, format, &seed);
    work->expected = new_expected(&work->sample.problem);

    struct problem *device = &work->device;
    *device = work->sample.problem;
    device->x = repeat_on_device(&device->x, scenario.rows);
    if (scenario.operation != MATMUL) route_tokens(cpu, work);
    load_layers(cpu, work);
    work->y = new_device_matrix(NIB_BF16, scenario.rows * outputs_per_token(device),
                                output_columns(device), COMPACT);

    work->copies = copies_for(work->bytes);
    for (int i = 0; i < work->copies; i++) {
        if (strcmp(format, "bf16") != 0) {
            work->packed[i] = pack_problem(gpu, device);
            continue;
        }
        work->dense[i] = new_device_matrix(NIB_BF16, scenario.outputs, scenario.inputs, COMPACT);
        queue_copy(work->dense[i].data, device->layers[0].quantized.codes.data, work->bytes);
    }
}

void free_workload(nib_context *cpu, struct workload *work) {
    for (int i = 0; i < work->copies; i++) destroy_packed(&work->packed[i]);
    free_expected(&work->expected);
    free_routing(&work->routing);
    free_trial(cpu, &work->sample);
    release_mirrors();
}

// ---- Running -----------------------------------------------------------------------------------

// The token whose routing a call begins with. The first call takes the last tokens.
static int64_t first_routed(const struct workload *work, int call) {
    int64_t spare = work->scenario.rows - work->rows;
    return spare - call * work->rows % (spare + 1);
}

void queue_product(nib_context *gpu, const struct workload *work, struct turn turn) {
    struct problem problem = work->device;
    problem.x.data = (uint16_t *)problem.x.data + first_routed(work, 0) * problem.x.columns;
    if (problem.operation != MATMUL) {
        problem.routing.ids += first_routed(work, turn.call) * problem.routing.top_k;
        problem.routing.weights += first_routed(work, turn.call) * problem.routing.top_k;
    }
    if (work->dense[0].data) {
        nib_matrix x = first_rows(&problem.x, work->rows), y = first_rows(&work->y, work->rows);
        queue_dense_product(&work->dense[turn.copy], &x, &y);
        return;
    }
    must(gpu,
         run_problem(gpu, &problem, &work->packed[turn.copy], work->rows, NIB_ACCURATE, &work->y));
}

// Lays each repeat of the sampled outputs over the sample's in turn.
static double worst_repeat(const struct workload *work, const uint16_t *rows) {
    nib_matrix sampled = new_output(&work->sample.problem, NIB_BF16);
    int64_t count = outputs_per_token(&work->device), columns = work->y.columns;
    uint16_t *token = (uint16_t *)sampled.data + checked_token(work) * count * sampled.columns;
    double worst = 0;
    for (int64_t first = 0; first < columns; first += sampled.columns) {
        for (int64_t row = 0; row < count; row++)
            memcpy(token + row * sampled.columns, rows + row * columns + first,
                   (size_t)least(sampled.columns, columns - first) * sizeof *rows);
        worst = fmax(worst, token_error(&work->expected, &sampled, checked_token(work)));
    }
    free(sampled.data);
    return worst;
}

double product_error(nib_context *gpu, const struct workload *work) {
    int64_t elements = outputs_per_token(&work->device) * work->y.columns;
    uint16_t *host = allocate(1, elements, sizeof *host);
    uint16_t *device = (uint16_t *)work->y.data + (work->rows - 1) * elements;
    size_t bytes = (size_t)elements * sizeof *host;
    copy_to_device(device, memset(host, 0xFF, bytes), bytes);
    queue_product(gpu, work, (struct turn){0});
    copy_to_host(host, device, bytes);
    double error = worst_repeat(work, host);
    free(host);
    return error;
}

double bytes_read(const struct workload *work, int calls) {
    const nib_routing *routing = &work->routing;
    if (!routing->ids) return (double)work->bytes;
    int used = 0;
    for (int call = 0; call < calls; call++) {
        const int32_t *ids = routing->ids + first_routed(work, call) * routing->top_k;
        uint64_t experts = 0;
        for (int64_t slot = 0; slot < work->rows * routing->top_k; slot++)
            experts |= UINT64_C(1) << ids[slot];
        used += __builtin_popcountll(experts);
    }
    return (double)work->bytes * used / calls / (double)work->scenario.experts;
}
