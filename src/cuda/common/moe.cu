// The fused layer: sort, gate_up, activate, down, and add each token's slots in their own order.
// Where the kernels can do the sorting and activating themselves, it takes three launches.
//
// Between the steps, values are bf16 if x is. f16 lacks the range, so then they are f32, and each
// row of activations is brought into range by a power of two that down's product undoes.
#include "cuda/common/slots.h"

constexpr int THREADS = 256, WARPS = THREADS / WARP;

struct activate_job {
    packed down;
    row_list rows;
    gating gate;
    nib_matrix gate_ups, hidden;
    const float *input_weights; // by slot; may be NULL
    float *row_factors;         // NULL for bf16
};

// 0 for padding.
INLINE float activation_at(const activate_job &job, int row, int expert, int position,
                           float weight) {
    int input = input_at(job.down, expert, position);
    if (input < 0) return 0;
    int gate = job.gate.interleaved ? 2 * input : input;
    int up = job.gate.interleaved               ? gate + 1
             : job.gate.activation == NIB_RELU2 ? gate
                                                : gate + job.down.columns;
    const uint8_t *values = matrix_at(&job.gate_ups, row, 0);
    return gated(&job.gate, load_float(values, job.gate_ups.dtype, gate) * weight,
                 load_float(values, job.gate_ups.dtype, up) * weight);
}

INLINE int row_shift(const activate_job &job, int row, int expert, float weight) {
    int32_t *warp_maxima = (int32_t *)shared_memory(), largest = 0;
    for (int position = thread_index(); position < job.hidden.columns; position += THREADS)
        largest =
            max_int(largest, magnitude_bits(activation_at(job, row, expert, position, weight)));
    largest = warp_max(largest);
    if (lane_index() == 0) warp_maxima[warp_index()] = largest;
    sync_block();
    UNROLLED_FOR (warp, WARPS) largest = max_int(largest, warp_maxima[warp]);
    return f16_shift_for(as_float(largest));
}

// It writes by position, which is down's gathering too.
static KERNEL(THREADS, 1) activate_rows(PARAMETER activate_job job) {
    allow_next_launch();
    wait_for_earlier_launch();
    int row = (int)block_index().x, pairs = (int)job.hidden.columns / 2;
    int expert = expert_of(job.rows, row);
    if (expert == job.down.experts) return;
    float weight = job.input_weights ? job.input_weights[slot_of(job.rows, row)] : 1, gain = 1;
    if (job.row_factors) {
        int shift = row_shift(job, row, expert, weight);
        gain = power_of_two(shift);
        if (thread_index() == 0) job.row_factors[row] = power_of_two(-shift);
    }
    uint32_t *hidden = (uint32_t *)matrix_at(&job.hidden, row, 0);
    for (int pair = (int)block_index().y * THREADS + thread_index(); pair < pairs;
         pair += (int)grid_size().y * THREADS)
        hidden[pair] = pair_from_floats(
            job.hidden.dtype, activation_at(job, row, expert, 2 * pair, weight) * gain,
            activation_at(job, row, expert, 2 * pair + 1, weight) * gain);
}

struct add_job {
    slot_source source;
    bool weighted;
    nib_matrix downs, y; // by slot; by token
};

static KERNEL(THREADS, 1) add_slots(PARAMETER add_job job) {
    allow_next_launch();
    wait_for_earlier_launch();
    int64_t item = global_thread(THREADS), runs = divide_up(job.y.columns, RUN);
    int64_t token = item / runs, column = item % runs * RUN, top_k = job.source.routing.top_k;
    if (token >= job.y.rows) return;
    float totals[RUN] = {};
    for (int64_t slot = token * top_k; slot < (token + 1) * top_k; slot++) {
        if (expert_of(job.source, slot) == job.source.experts) continue;
        float weight = job.weighted ? job.source.routing.weights[slot] : 1, values[RUN];
        load_run(matrix_at(&job.downs, slot, column), job.downs.dtype, job.y.columns - column,
                 values);
        UNROLLED_FOR (i, RUN) totals[i] = fused(values[i], weight, totals[i]);
    }
    store_floats<RUN>(matrix_at(&job.y, token, column), job.y.dtype, job.y.columns - column,
                      totals);
}

struct moe_scratch {
    sorted_slots sorted;
    float *row_factors;
    void *results; // of either product, in turn
    words4 *gate_up_sums, *down_sums;
    nib_matrix gathered, hidden;
};

static moe_scratch take_scratch(const gpu *state, arena *space, const packed &gate_up,
                                const packed &down, int64_t tokens, int64_t top_k) {
    moe_scratch room = {nib_cuda_take_slots(state, space, down.experts, tokens, top_k)};
    int64_t rows = room.sorted.room;
    room.row_factors = (float *)take(space, rows, sizeof(float));
    room.results =
        take(space, rows * round_up(larger(gate_up.rows, down.rows), RUN), sizeof(float));
    room.gathered = take_rows(space, gate_up, rows);
    room.hidden = take_rows(space, down, rows);
    arena shared = *space; // the products take turns
    room.gate_up_sums = state->family->take_partial_sums(state, space, gate_up, rows);
    room.down_sums = state->family->take_partial_sums(state, &shared, down, rows);
    if (shared.used > space->used) *space = shared;
    return room;
}

// The product can apply the activation itself if that needs no second look at a row.
static bool is_gated_in_product(const gpu *state, const moe &layer, int tile, nib_matrix hidden) {
    hidden.columns = layer.down.weight->columns;
    return hidden.dtype == NIB_BF16 && !layer.weight_on_input &&
           !needs_gathering(state->family->tile_at(tile), packed_of(layer.down.weight), {hidden}) &&
           state->family->can_gate(packed_of(layer.gate_up.weight), *layer.down.gating);
}

static void run_chunk(queue &work, const moe &layer, const moe_scratch &room, int64_t first) {
    const packed &gate_up = packed_of(layer.gate_up.weight), &down = packed_of(layer.down.weight);
    nib_routing chunk = chunk_of(layer.routing, room.sorted, first);
    nib_dtype dtype = layer.gate_up.x.dtype;
    int tile = (int)smaller(tile_for_slots(work.gpu, gate_up, dtype, chunk),
                            tile_for_slots(work.gpu, down, dtype, chunk));
    slot_source source = {chunk, down.experts, layer.expert_map, layer.global_experts};
    row_list rows = nib_cuda_sort_slots(work, source, room.sorted, tile, false);
    auto results_of = [&](const packed &weight) {
        return nib_matrix{room.results, dtype == NIB_F16 ? NIB_F32 : NIB_BF16, rows.count,
                          weight.rows, round_up(weight.rows, RUN)};
    };

    nib_matrix hidden = rows_of(room.hidden, 0, rows.count);
    hidden.dtype = dtype;
    float *row_factors = dtype == NIB_F16 ? room.row_factors : nullptr;
    operand x = {rows_of(layer.gate_up.x, first, chunk.tokens), (int)chunk.top_k};
    x = nib_cuda_gather(work, gate_up, rows, x, room.gathered);
    tile_job job = job_for(layer.gate_up, rows, x, {results_of(gate_up)}, room.gate_up_sums);
    if (is_gated_in_product(work.gpu, layer, tile, hidden)) {
        hidden.columns = down.columns;
        job.y = {hidden};
        job.gate = *layer.down.gating;
        job.gated = true;
        work.gpu->family->multiply(work, job);
    } else {
        work.gpu->family->multiply(work, job);
        // A row that must be brought into range belongs to one block.
        launch_shape shape =
            rows_by_parts(rows.count, row_factors ? 1 : hidden.columns / 2, THREADS);
        shape.shared_bytes = WARPS * sizeof(int32_t);
        launch(work, activate_rows, early(work, shape),
               activate_job{down, rows, *layer.down.gating, results_of(gate_up), hidden,
                            layer.weight_on_input ? chunk.weights : nullptr, row_factors});
    }

    job = job_for(layer.down, rows, {hidden}, {results_of(down), 1}, room.down_sums);
    job.row_factors = row_factors;
    job.rows_are_settled = true;
    work.gpu->family->multiply(work, job);
    launch(work, add_slots,
           early(work, threads_for(chunk.tokens * divide_up(down.rows, RUN), THREADS)),
           add_job{source, !layer.weight_on_input, results_of(down),
                   rows_of(layer.down.y, first, chunk.tokens)});
}

size_t nib_cuda_moe_scratch(const nib_context *context, const nib_weight *gate_up,
                            const nib_weight *down, int64_t tokens, int64_t top_k) {
    arena space = {};
    take_scratch(context->gpu, &space, packed_of(gate_up), packed_of(down), tokens, top_k);
    return space.used;
}

nib_status nib_cuda_moe(nib_context *context, const moe *layer) {
    const nib_weight *gate_up = layer->gate_up.weight, *down = layer->down.weight;
    int64_t tokens = layer->routing.tokens, top_k = layer->routing.top_k;
    arena space = {nullptr, nib_cuda_moe_scratch(context, gate_up, down, tokens, top_k)};
    TRY(nib_cuda_begin_product(context, &layer->gate_up.x, &space));
    moe_scratch room =
        take_scratch(context->gpu, &space, packed_of(gate_up), packed_of(down), tokens, top_k);
    queue work = open_queue(context);
    for (int64_t first = 0; first < tokens; first += room.sorted.chunk_tokens)
        run_chunk(work, *layer, room, first);
    return close_queue(work);
}
