// The fused layer: sort, gate_up, activate, down, and add each token's slots in their own order.
// Where the kernels can do the sorting and activating themselves, it takes three launches. A dense
// layer has nothing to sort or to add.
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

// What one product needs for itself. The products take turns, and so share this memory.
struct product_scratch {
    words4 *partial_sums;
    nib_matrix gathered;
    strip_space strip;
};

struct layer_scratch {
    sorted_slots sorted; // a dense layer has only its sizes
    float *row_factors;
    void *results; // of gate and up, and then of down
    nib_matrix hidden;
    product_scratch gate_up, up, down;
};

static int64_t gate_up_rows(const moe &layer) {
    return layer.gate_up.weight->rows + (layer.up.weight ? layer.up.weight->rows : 0);
}

static layer_scratch take_scratch(const gpu *state, arena *space, const moe &layer) {
    const packed &down = packed_of(layer.down.weight);
    int64_t tokens = layer.routing.tokens, top_k = layer.routing.top_k;
    int64_t dense = chunk_tokens(state, tokens, 1);
    layer_scratch room = {top_k ? nib_cuda_take_slots(state, space, down.experts, tokens, top_k)
                                : sorted_slots{dense, dense}};
    int64_t rows = room.sorted.room;
    room.row_factors = (float *)take(space, rows, sizeof(float));
    room.results =
        take(space, rows * round_up(larger(gate_up_rows(layer), down.rows), RUN), sizeof(float));
    room.hidden = take_rows(space, down, rows);
    const arena start = *space;
    auto take_turn = [&](const product &call, int64_t gathered_rows) -> product_scratch {
        if (!call.weight) return {};
        const packed &weight = packed_of(call.weight);
        arena turn = start;
        product_scratch own = {state->family->take_partial_sums(state, &turn, weight, rows),
                               take_rows(&turn, weight, gathered_rows),
                               nib_cuda_take_strip(state, &turn, weight, top_k ? 0 : rows)};
        if (turn.used > space->used) *space = turn;
        return own;
    };
    room.gate_up = take_turn(layer.gate_up, rows);
    room.up = take_turn(layer.up, rows);
    room.down = take_turn(layer.down, 0);
    return room;
}

// Some of a layer's tokens, on their way through it.
struct layer_chunk {
    const moe &layer;
    const layer_scratch &room;
    nib_matrix x;
    row_list slots; // in a dense layer, only their count
};

static row_list rows_for(const gpu *state, const layer_chunk &chunk, const product &call) {
    if (is_routed(chunk.slots)) return chunk.slots;
    return dense_rows(state, packed_of(call.weight), chunk.x.dtype, chunk.slots.count);
}

static nib_matrix results_of(const layer_chunk &chunk, int64_t columns) {
    return {chunk.room.results, chunk.x.dtype == NIB_F16 ? NIB_F32 : NIB_BF16, chunk.slots.count,
            columns, round_up(columns, RUN)};
}

// The product can apply the activation itself if that needs no second look at a row.
static bool is_gated_in_product(const gpu *state, const layer_chunk &chunk, nib_matrix hidden) {
    const moe &layer = chunk.layer;
    const packed &gate_up = packed_of(layer.gate_up.weight);
    tile_shape next = state->family->tile_at(rows_for(state, chunk, layer.down).tile);
    return hidden.dtype == NIB_BF16 && !layer.weight_on_input && !layer.up.weight &&
           !needs_gathering(next, packed_of(layer.down.weight), {hidden}) &&
           state->family->can_gate(gate_up, *layer.down.gating) &&
           (is_routed(chunk.slots) || !is_for_cublas(state, gate_up, chunk.slots.count));
}

// The job of gate or up, whose rows this gathers if they need it.
static tile_job first_job(queue &work, const layer_chunk &chunk, const product &call,
                          const product_scratch &own, nib_matrix y) {
    row_list rows = rows_for(work.gpu, chunk, call);
    operand x = nib_cuda_gather(work, packed_of(call.weight), rows,
                                {chunk.x, (int)chunk.layer.routing.top_k}, own.gathered);
    return job_for(call, rows, x, {y}, own.partial_sums);
}

// Gives down's input, by position.
static nib_matrix compute_hidden(queue &work, const layer_chunk &chunk, float *row_factors) {
    const moe &layer = chunk.layer;
    const layer_scratch &room = chunk.room;
    const packed &down = packed_of(layer.down.weight);
    nib_matrix hidden = rows_of(room.hidden, 0, chunk.slots.count);
    hidden.dtype = chunk.x.dtype;
    nib_matrix gate_ups = results_of(chunk, gate_up_rows(layer));
    int64_t first = layer.gate_up.weight->rows;
    tile_job job =
        first_job(work, chunk, layer.gate_up, room.gate_up, columns_of(gate_ups, 0, first));
    job.gated = is_gated_in_product(work.gpu, chunk, columns_of(hidden, 0, down.columns));
    if (job.gated) {
        job.y = {columns_of(hidden, 0, down.columns)};
        job.gate = *layer.down.gating;
    }
    nib_cuda_multiply(work, job, room.gate_up.strip);
    if (job.gated) return job.y.matrix;
    if (layer.up.weight) {
        job = first_job(work, chunk, layer.up, room.up, columns_of(gate_ups, first, first));
        nib_cuda_multiply(work, job, room.up.strip);
    }

    // A row that must be brought into range belongs to one block.
    launch_shape shape = rows_by_parts(hidden.rows, row_factors ? 1 : hidden.columns / 2, THREADS);
    shape.shared_bytes = WARPS * sizeof(int32_t);
    const float *weights = layer.weight_on_input ? chunk.slots.source.routing.weights : nullptr;
    launch(work, activate_rows, early(work, shape),
           activate_job{down, chunk.slots, *layer.down.gating, gate_ups, hidden, weights,
                        row_factors});
    return hidden;
}

static row_list sort_chunk(queue &work, const moe &layer, const sorted_slots &sorted,
                           int64_t first) {
    nib_routing routing = chunk_of(layer.routing, sorted, first);
    int tile = INT32_MAX;
    slot_source source = {routing, (int)layer.down.weight->experts, layer.expert_map,
                          layer.global_experts};
    const nib_weight *weights[] = {layer.gate_up.weight, layer.up.weight, layer.down.weight};
    for (const nib_weight *weight : weights)
        if (weight)
            tile = (int)smaller(
                tile, tile_for_slots(work.gpu, packed_of(weight), layer.gate_up.x.dtype, routing));
    return nib_cuda_sort_slots(work, source, sorted, tile, false);
}

static void run_chunk(queue &work, const moe &layer, const layer_scratch &room, int64_t first) {
    int64_t tokens = smaller(room.sorted.chunk_tokens, layer.routing.tokens - first);
    bool routed = layer.routing.top_k != 0;
    layer_chunk chunk = {layer, room, rows_of(layer.gate_up.x, first, tokens),
                         routed ? sort_chunk(work, layer, room.sorted, first)
                                : row_list{(int)tokens}};
    float *row_factors = chunk.x.dtype == NIB_F16 ? room.row_factors : nullptr;
    nib_matrix hidden = compute_hidden(work, chunk, row_factors);

    nib_matrix y = rows_of(layer.down.y, first, tokens), downs = results_of(chunk, y.columns);
    tile_job job = job_for(layer.down, rows_for(work.gpu, chunk, layer.down), {hidden},
                           routed ? operand{downs, 1} : operand{y}, room.down.partial_sums);
    job.row_factors = row_factors;
    job.rows_are_settled = true;
    nib_cuda_multiply(work, job, room.down.strip);
    if (routed)
        launch(work, add_slots,
               early(work, threads_for(tokens * divide_up(y.columns, RUN), THREADS)),
               add_job{chunk.slots.source, !layer.weight_on_input, downs, y});
}

size_t nib_cuda_mlp_scratch(const nib_context *context, const moe *layer) {
    arena space = {};
    take_scratch(context->gpu, &space, *layer);
    return space.used;
}

nib_status nib_cuda_mlp(nib_context *context, const moe *layer) {
    arena space = {nullptr, nib_cuda_mlp_scratch(context, layer)};
    TRY(nib_cuda_begin_product(context, &layer->gate_up.x, &space));
    layer_scratch room = take_scratch(context->gpu, &space, *layer);
    queue work = open_queue(context);
    for (int64_t first = 0; first < layer->routing.tokens; first += room.sorted.chunk_tokens)
        run_chunk(work, *layer, room, first);
    return close_queue(work);
}
