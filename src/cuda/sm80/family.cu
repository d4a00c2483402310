// Launches the mma kernels, which every card from Ampere on can run.
#include "cuda/sm80/choices.h"

static int64_t output_tiles(const packed &weight, int tile) {
    return divide_up(weight.rows, outputs_of(tile));
}

static words4 *take_partial_sums(const gpu *state, arena *space, const packed &weight,
                                 int64_t rows) {
    int64_t splits = most_splits(state, weight), floats = 0;
    for (int tile = 0; splits > 1 && tile < TILES; tile++) {
        // At worst, each row has a batch of its own.
        int64_t blocks = smaller(rows, ARRIVALS) * output_tiles(weight, tile) * splits;
        blocks = smaller(blocks, most_split_blocks(state, tile));
        floats = larger(floats, blocks * TILE[tile].rows * outputs_of(tile));
    }
    return (words4 *)take(space, floats, sizeof(float));
}

static void multiply(queue &work, tile_job job) {
    const packed &weight = job.weight;
    int tile = job.rows.tile, steps = stage_steps(tile, weight.codec), units = steps * STEP_UNITS;
    job.output_tiles = (int)output_tiles(weight, tile);
    job.arrivals = work.gpu->counters->arrivals;
    job.stage_headers = (int)smaller(units, divide_up(units - 1, weight.span) + 1);

    int64_t blocks = (int64_t)job.output_tiles * job.rows.batch_count;
    int64_t splits = job.partial_sums ? choose_splits(work.gpu, weight, tile, blocks) : 1;
    job.split_steps = (int)divide_up(weight.steps, splits);
    splits = divide_up(weight.steps, job.split_steps);

    int stage_bytes = TILE[tile].rows * stage_row_bytes(tile, weight.codec) +
                      outputs_of(tile) / PANEL * job.stage_headers * weight.header_bytes;
    int shared_bytes = (int)larger(STAGES * stage_bytes, TILE[tile].rows * sums_row_bytes(tile));
    auto *kernel_for = job.x.matrix.dtype == NIB_F16 ? nib_cuda_f16_kernel : nib_cuda_bf16_kernel;
    launch(work, kernel_for(weight.codec, tile),
           {{(uint32_t)blocks, (uint32_t)splits, 1}, TILE[tile].warps * WARP, shared_bytes}, job);
}

static tile_shape tile_at(size_t tile) {
    if (tile >= COUNT(TILE)) return {};
    return {.name = TILE[tile].name, .rows = TILE[tile].rows, .reads_slots = true};
}

static bool can_gate(const packed &, const gating &) { return false; }

const kernel_family *nib_cuda_sm80_family() {
    static const kernel_family FAMILY = {.name = "sm80",
                                         .least_capability = 80,
                                         .most_capability = INT32_MAX,
                                         .cublas_rows = CUBLAS_ROWS,
                                         .tile_at = tile_at,
                                         .choose_tile = choose_tile,
                                         .take_partial_sums = take_partial_sums,
                                         .can_gate = can_gate,
                                         .multiply = multiply};
    return &FAMILY;
}
