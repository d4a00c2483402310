// Expands a packed weight: a strip at a time, to hand a product of many rows to cuBLASLt, or the
// rows that an embedding is asked for.
#include "cuda/common/decode.h"
#include "cuda/common/product.h"

constexpr int THREADS = 256, ROW_BYTES = STEP * 2 + 16, WARP_BYTES = PANEL * ROW_BYTES;

struct strip_job {
    packed weight;
    int64_t first_panel, panels;
    uint16_t *strip; // [output][position]

    // With these, each of `panels` is the one that holds an id, whose row alone goes to y.
    const int32_t *ids;
    nib_matrix y;
};

// `values` is NULL for an id that names no row.
INLINE void store_looked_up(const strip_job &job, int64_t index, int step, const uint16_t *values) {
    constexpr uint16_t NAN_IN_EITHER = 0x7FFF;
    uint16_t *row = (uint16_t *)matrix_at(&job.y, index, 0);
    for (int at = lane_index(); at < STEP; at += WARP) {
        int input = input_at(job.weight, 0, step * STEP + at);
        if (input >= 0) row[input] = values ? values[at] : NAN_IN_EITHER;
    }
}

// A warp decodes a step of a panel. It passes through shared memory to leave in whole lines.
template <int CODEC_INDEX, nib_dtype DTYPE>
static KERNEL(THREADS, 1) expand_steps(PARAMETER strip_job job) {
    using format = decoder<CODEC_INDEX, DTYPE, false>;
    const packed &weight = job.weight;
    int64_t item = global_thread(THREADS) / WARP;
    if (item >= job.panels * weight.steps) return;
    int step = (int)((uint32_t)item % weight.steps), lane = lane_index();
    int64_t strip_panel = (uint32_t)item / weight.steps, panel = job.first_panel + strip_panel;
    int id = job.ids ? job.ids[strip_panel] : 0;
    if (id < 0 || id >= weight.rows) return store_looked_up(job, strip_panel, step, nullptr);
    if (job.ids) panel = id / PANEL;

    step_codes<format::BITS> codes(codes_at(weight, format::BITS, panel, step), true);
    const output_note *note = weight.notes + panel * PANEL + lane_output();
    const float multipliers[2] = {note[0].multiplier, note[1].multiplier};
    group_state groups[2];
    format::start(weight, note, groups);
    uint8_t *rows = shared_memory() + warp_index() * WARP_BYTES;
    UNROLLED_FOR (unit, STEP_UNITS) {
        int header = header_of(weight, step * STEP_UNITS + unit);
        if (unit == 0 || !format::SUB_SPAN)
            format::read_header(weight, header_at(weight, panel, header),
                                unit_in_header(weight, step * STEP_UNITS + unit), groups);
        words4 pairs = format::fragment(groups, codes, unit);
        UNROLLED_FOR (r, 4) {
            float scale = groups[r % 2].scale * multipliers[r % 2];
            uint32_t *row = (uint32_t *)(rows + (lane_output() + r % 2) * ROW_BYTES);
            row[unit * 8 + r / 2 * 4 + lane % 4] =
                pair_from_floats(DTYPE, half_of(DTYPE, pairs.word[r], 0) * scale,
                                 half_of(DTYPE, pairs.word[r], 1) * scale);
        }
    }
    sync_warp();
    if (job.ids)
        return store_looked_up(job, strip_panel, step, (uint16_t *)(rows + id % PANEL * ROW_BYTES));
    UNROLLED_FOR (pass, PANEL / 4) {
        int row = pass * 4 + lane / 8;
        uint16_t *target = job.strip + (strip_panel * PANEL + row) * positions_of(weight);
        ((words4 *)(target + step * STEP))[lane % 8] =
            ((const words4 *)(rows + row * ROW_BYTES))[lane % 8];
    }
}

typedef void strip_kernel(strip_job job);

template <int INDEX = 0> static strip_kernel *expander_for(int codec, nib_dtype dtype) {
    if constexpr (INDEX + 1 < CODECS)
        if (codec != INDEX) return expander_for<INDEX + 1>(codec, dtype);
    if constexpr (!is_compiled(INDEX))
        return nullptr;
    else
        return dtype == NIB_F16 ? expand_steps<INDEX, NIB_F16> : expand_steps<INDEX, NIB_BF16>;
}

static void expand(queue &work, nib_dtype dtype, const strip_job &job) {
    launch(work, expander_for(job.weight.codec, dtype),
           threads_for(job.panels * job.weight.steps * WARP, THREADS, THREADS / WARP * WARP_BYTES),
           job);
}

nib_status nib_cuda_gather_rows(nib_context *context, const lookup *rows) {
    const nib_matrix &y = rows->y;
    if (y.dtype == NIB_F32)
        return FAIL(context, NIB_UNSUPPORTED, "y is f32, but a GPU unpacks to f16 or bf16");
    const packed &weight = packed_of(rows->weight, y.dtype);
    queue work = open_queue(context);
    // The kernel counts its warps in 32 bits.
    for (int64_t first = 0, most = INT32_MAX / weight.steps; first < y.rows; first += most) {
        int64_t count = smaller(most, y.rows - first);
        expand(work, y.dtype,
               {weight, 0, count, nullptr, rows->ids + first, rows_of(y, first, count)});
    }
    return close_queue(work);
}

static bool suits_cublas(const tile_job &job) {
    const nib_matrix &x = job.x.matrix, &y = job.y.matrix;
    return !job.gated && !job.row_factors && (y.dtype == x.dtype || y.dtype == NIB_F32) &&
           has_aligned_rows(x) && has_aligned_rows(y) &&
           (!job.bias.data || (job.bias.dtype == y.dtype && is_aligned<words4>(job.bias.data)));
}

// False if the tiles must do it after all.
static bool multiply_expanded(queue &work, const tile_job &job, strip_space space) {
    const packed &weight = job.weight;
    const nib_matrix &x = job.x.matrix, &y = job.y.matrix;
    int64_t most_panels = strip_panels(work.gpu, weight);
    for (int64_t panel = 0; panel < weight.panels; panel += most_panels) {
        int64_t panels = smaller(most_panels, weight.panels - panel), first = panel * PANEL;
        expand(work, x.dtype, {weight, panel, panels, (uint16_t *)space.weights});
        gemm problem = {
            .dtype = x.dtype,
            .y_dtype = y.dtype,
            .rows = job.rows.count,
            .outputs = smaller(panels * PANEL, weight.rows - first),
            .inputs = x.columns,
            .x = x.data,
            .w = space.weights,
            .bias = job.bias.data ? matrix_at(&job.bias, 0, first) : nullptr,
            .y = matrix_at(&y, 0, first),
            .x_stride = x.stride,
            .w_stride = positions_of(weight),
            .y_stride = y.stride,
            .workspace = space.workspace,
            .workspace_bytes = space.workspace_bytes,
        };
        if (work.problem || !nib_cublas_multiply(work.gpu->cublas, &problem, work.gpu->stream))
            return false;
    }
    // Only the device knows which outputs overflowed or flushed in f16. Usually none did, and
    // every block of this launch returns at once.
    if (x.dtype == NIB_F16 && (weight.is_rounded || !is_f16(CODEC[weight.codec].element))) {
        tile_job repair = job;
        repair.only_unfit = true;
        repair.partial_sums = nullptr;
        work.gpu->family->multiply(work, repair);
    }
    return true;
}

void nib_cuda_multiply(queue &work, const tile_job &job, strip_space space) {
    if (!space.weights || !is_for_cublas(work.gpu, job.weight, job.rows.count) ||
        !suits_cublas(job) || !multiply_expanded(work, job, space))
        work.gpu->family->multiply(work, job);
}
