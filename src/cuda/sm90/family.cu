// Launches Hopper's kernels.
#include "cuda/sm90/choices.h"

static bool has_halves(const tile_job &job) { return job.gated && !job.gate.interleaved; }

static bool can_gate(const packed &weight, const gating &gate) {
    return gate.activation != NIB_GELU && gate.activation != NIB_RELU2 &&
           (gate.interleaved || weight.rows % (2 * PANEL) == 0);
}

static sigmoid_gate sigmoid_gate_for(const gating &gate) {
    constexpr float LOG2_E = 1.44269504f;
    if (gate.activation == NIB_GELU_TANH)
        return {-LOG2_E * GELU_TANH_LINEAR, -LOG2_E * GELU_TANH_CUBIC, INFINITY, 0};
    if (gate.activation == NIB_CLAMPED_SWIGLU)
        return {-LOG2_E * gate.swiglu.alpha, 0, gate.swiglu.limit, gate.swiglu.beta};
    return {-LOG2_E, 0, INFINITY, 0};
}

// The most units, up to two steps, that never have a header begin among them.
static int header_units(const packed &weight) {
    int units = 2 * STEP_UNITS;
    while (weight.headers > 1 && (weight.span % units || weight.phase % units)) units /= 2;
    return units;
}

// The most headers that so many steps touch, from a multiple of that many.
static int headers_for(const packed &weight, int steps) {
    int units = steps * STEP_UNITS, grain = (int)smaller(header_units(weight), units);
    if (weight.phase == 0 && (weight.span % units == 0 || units % weight.span == 0))
        return (int)divide_up(units, weight.span);
    return (int)divide_up(units - grain, weight.span) + 1;
}

static schedule plan_tiles(tile_job &job, const tile &shape) {
    int pairs = shape.outputs / PANEL / 2;
    job.output_tiles = (int)divide_up(job.weight.panels, 2 * pairs);
    int items = job.output_tiles * job.rows.batch_count;
    return {.tile_rows = shape.rows,
            .pairs = pairs,
            .tile_advance = has_halves(job) ? pairs : 2 * pairs,
            .pair_distance = has_halves(job) ? job.weight.panels / 2 : pairs,
            .band = is_routed(job.rows) ? 1 : BAND,
            .whole_items = items,
            .items = items,
            .header_units = header_units(job.weight),
            .gate = sigmoid_gate_for(job.gate)};
}

static void map_tensor(queue &work, const tensor_shape &shape, tensor_map *map) {
    if (!work.problem) work.problem = nib_device_map_tensor(&shape, map);
}

// An array of [expert][half][panel][lines][words], of which a box takes a tile's panels.
static tensor_shape panels_shape(const ring_job &job, const void *data, int64_t lines,
                                 int64_t line_bytes, int box_lines, int box_bytes) {
    const packed &weight = job.product.weight;
    int halves = has_halves(job.product) ? 2 : 1, panels = weight.panels / halves;
    int64_t panel_bytes = lines * line_bytes;
    return {
        .data = data,
        .element_bytes = MAP_WORD_BYTES,
        .axes = MOST_AXES,
        .sizes = {line_bytes / MAP_WORD_BYTES, lines, panels, halves, weight.experts},
        .strides = {0, line_bytes, panel_bytes, panels * panel_bytes, weight.panels * panel_bytes},
        .box = {box_bytes / MAP_WORD_BYTES, box_lines, 2 * job.plan.pairs / halves, halves, 1}};
}

static void map_operands(queue &work, ring_job &job, const tile &shape) {
    const packed &weight = job.product.weight;
    const nib_matrix &x = job.product.x.matrix;
    int64_t stride = x.rows == 1 ? x.columns : x.stride;
    if (!has_few_rows(shape.kernel))
        map_tensor(
            work,
            {x.data, 2, 2, true, {x.columns, x.rows}, {0, 2 * stride}, {STEP, job.plan.tile_rows}},
            &job.rows_map);
    constexpr int LINE_BYTES = step_bytes(1);
    map_tensor(work,
               panels_shape(job, weight.codes, (int64_t)weight.steps * weight.bits, LINE_BYTES,
                            job.stage_steps * weight.bits, LINE_BYTES),
               &job.codes_map);
    if (weight.header_bytes)
        map_tensor(work,
                   panels_shape(job, weight.header_data, 1,
                                (int64_t)weight.headers * weight.header_bytes, 1, job.header_bytes),
                   &job.headers_map);
}

static void lay_out_stage(ring_job &job, const tile &shape, int slices) {
    const packed &weight = job.product.weight;
    int panels = shape.outputs / PANEL;
    job.slices = slices;
    job.consumers = slices * panels / KERNEL_SHAPE[shape.kernel].panels;
    job.stage_steps = slices * own_steps(shape.kernel, weight.codec);
    job.header_bytes = headers_for(weight, job.stage_steps) * weight.header_bytes;
    bool few = has_few_rows(shape.kernel);
    int64_t row_bytes =
        few ? smaller(shape.rows, job.product.rows.count) * row_pitch(job.stage_steps)
            : shape.rows * job.stage_steps * ROW_BYTES;
    int code_bytes = panels * job.stage_steps * step_bytes(weight.bits);
    job.codes_at = (int)round_up(row_bytes, BOX_ALIGNMENT);
    job.headers_at = job.codes_at + code_bytes;
    job.weight_bytes = code_bytes + panels * job.header_bytes;
    job.stage_bytes =
        (int)round_up(job.codes_at + job.weight_bytes, few ? BOX_ALIGNMENT : SWIZZLE_ALIGNMENT);
}

static bool can_store_directly(const tile_job &job, const tile &shape) {
    const nib_matrix &y = job.y.matrix;
    if (has_few_rows(shape.kernel)) return false;
    if (job.gated) return shape.kernel == WIDE_TILE;
    return y.dtype == job.x.matrix.dtype && is_aligned<uint32_t>(y.data) && y.columns % 2 == 0 &&
           y.stride % 2 == 0 && y.stride <= INT32_MAX && !job.row_factors;
}

constexpr int TRAILING_BYTES = BARRIER_BYTES + sizeof(listed_rows);

// K is sliced among all the warps that the kernel has, or fewer if a copy or the memory is too
// small.
static void lay_out_ring(const gpu *state, ring_job &job, const tile &shape) {
    const kernel_shape &kernel = KERNEL_SHAPE[shape.kernel];
    constexpr int LEAST_STAGES = 2, RESERVED_BYTES = 1024; // of each block, for the system
    int room = (state->traits.most_shared_bytes + RESERVED_BYTES) / kernel.blocks - RESERVED_BYTES -
               TRAILING_BYTES;
    int slices = kernel.consumers * kernel.panels * PANEL / shape.outputs;
    lay_out_stage(job, shape, slices);
    while (slices > 1 &&
           (job.header_bytes > MOST_BOX * MAP_WORD_BYTES || LEAST_STAGES * job.stage_bytes > room))
        lay_out_stage(job, shape, slices /= 2);
    int steps = job.product.weight.steps;
    job.plan.split_steps =
        (int)round_up(divide_up(steps, splits_for(state, job.product, shape)), job.stage_steps);
    job.stores_directly =
        job.slices == 1 && job.plan.split_steps >= steps && can_store_directly(job.product, shape);
    int64_t useful = job.stores_directly
                         ? MOST_STAGES
                         : smaller(job.plan.split_steps / job.stage_steps, MOST_STAGES);
    job.stages = (int)smaller(larger(room / job.stage_bytes, LEAST_STAGES), useful);
    int part_bytes = job.slices * shape.rows * shape.outputs * (int)sizeof(float);
    job.barriers_at =
        (int)larger(job.stages * job.stage_bytes, job.stores_directly ? 0 : part_bytes);
}

// Only blocks that store directly can go on to another item.
static dimensions lay_out_grid(const gpu *state, ring_job &job, const tile &shape) {
    constexpr int MOST_HIGH = 65535;
    int64_t splits = divide_up(job.product.weight.steps, job.plan.split_steps),
            clusters = job.plan.items;
    if (job.stores_directly) {
        int resident = state->traits.multiprocessors * KERNEL_SHAPE[shape.kernel].blocks,
            tail = job.plan.items % resident;
        if (!is_routed(job.product.rows) && 2 * tail <= resident) {
            job.plan.whole_items -= tail;
            job.plan.items += tail;
        }
        clusters = smaller(job.plan.items, resident);
    }
    // Idle blocks keep the next kernel's from doubling up on a multiprocessor.
    if (has_few_rows(shape.kernel))
        clusters = larger(clusters, state->traits.multiprocessors / splits);
    int64_t deep = divide_up(clusters, MOST_HIGH);
    return {(uint32_t)splits, (uint32_t)divide_up(clusters, deep), (uint32_t)deep};
}

static void multiply(queue &work, tile_job product) {
    const tile &shape = TILE[product.rows.tile];
    ring_job job = {.product = product};
    job.plan = plan_tiles(job.product, shape);
    job.read_once = product.rows.count <= (int64_t)shape.rows * product.weight.experts;
    lay_out_ring(work.gpu, job, shape);
    dimensions grid = lay_out_grid(work.gpu, job, shape);
    map_operands(work, job, shape);
    auto *kernel_for =
        product.x.matrix.dtype == NIB_F16 ? nib_cuda_sm90_f16_kernel : nib_cuda_sm90_bf16_kernel;
    launch(work, kernel_for(product.weight.codec, shape.kernel),
           {.grid = grid,
            .threads = (job.consumers + KERNEL_SHAPE[shape.kernel].producers) * WARP,
            .shared_bytes = job.barriers_at + TRAILING_BYTES,
            .early = true,
            .clustered = grid.x > 1},
           job);
}

static tile_shape tile_at(size_t tile) {
    if (tile >= COUNT(TILE)) return {};
    bool few = has_few_rows(TILE[tile].kernel);
    return {TILE[tile].name, TILE[tile].rows, few, few, few};
}

static words4 *take_partial_sums(const gpu *, arena *, const packed &, int64_t) { return nullptr; }

const kernel_family *nib_cuda_sm90_family() {
    static const kernel_family FAMILY = {.name = "sm90",
                                         .least_capability = 90,
                                         .most_capability = 90,
                                         .launches_early = true,
                                         .cublas_rows = INT64_MAX,
                                         .tile_at = tile_at,
                                         .choose_tile = choose_tile,
                                         .take_partial_sums = take_partial_sums,
                                         .can_gate = can_gate,
                                         .multiply = multiply};
    return &FAMILY;
}
