#include "cuda/common/product.h"

constexpr int THREADS = 128, RUNS_TOGETHER = 4;

struct gather_job {
    packed weight;
    row_list rows;
    operand x;
    nib_matrix gathered;
    bool in_runs; // whether rows are only moved, and not rearranged
};

// A warp takes a row, or in a grid of several parts its share of one.
static KERNEL(THREADS, 1) gather_rows(PARAMETER gather_job job) {
    allow_next_launch();
    wait_for_earlier_launch();
    int row = (int)(global_thread(THREADS) / WARP);
    if (row >= job.rows.count) return;
    int expert = expert_of(job.rows, row);
    if (expert == job.weight.experts) return;
    const uint8_t *from = matrix_at(&job.x.matrix, row_in(job.x, job.rows, row), 0);
    words4 *to = (words4 *)matrix_at(&job.gathered, row, 0);
    int first = (int)block_index().y * WARP + lane_index(), stride = (int)grid_size().y * WARP;
    int runs = (int)job.gathered.columns / RUN;
    if (job.in_runs) {
        ROLLED for (int run = first; run < runs; run += RUNS_TOGETHER * stride) {
            words4 values[RUNS_TOGETHER];
            UNROLLED_FOR (i, RUNS_TOGETHER)
                values[i] = ((const words4 *)from)[min_int(run + i * stride, runs - 1)];
            UNROLLED_FOR (i, RUNS_TOGETHER) {
                if (run + i * stride < runs) to[run + i * stride] = values[i];
            }
        }
        return;
    }
    ROLLED for (int run = first; run < runs; run += stride) {
        words4 values = {};
        UNROLLED_FOR (i, RUN) {
            int input = input_at(job.weight, expert, run * RUN + i);
            if (input >= 0)
                values.word[i / 2] |= (uint32_t)((const uint16_t *)from)[input] << i % 2 * 16;
        }
        to[run] = values;
    }
}

nib_status nib_cuda_begin_product(nib_context *context, const nib_matrix *x, arena *space) {
    if (x->dtype == NIB_F32)
        return FAIL(context, NIB_UNSUPPORTED, "x is f32, but a GPU takes f16 or bf16");
    if (space->used > context->scratch_bytes)
        return FAIL(context, NIB_OUT_OF_MEMORY,
                    "this call needs %zu bytes of scratch, but the context has %zu; on a GPU, call "
                    "nib_reserve_scratch first",
                    space->used, context->scratch_bytes);
    *space = {(uint8_t *)context->scratch, 0};
    return NIB_OK;
}

operand nib_cuda_gather(queue &work, const packed &weight, row_list rows, operand x,
                        nib_matrix room) {
    if (!needs_gathering(work.gpu->family->tile_at(rows.tile), weight, x)) return x;
    bool in_runs = !needs_rearranging(weight, x.matrix) && x.matrix.columns == room.columns;
    room.dtype = x.matrix.dtype;
    room.rows = rows.count;
    launch_shape shape =
        rows_by_parts(divide_up(rows.count, THREADS / WARP),
                      room.columns / RUN / (in_runs ? RUNS_TOGETHER : 1) + 1, WARP);
    shape.threads = THREADS;
    launch(work, gather_rows, early(work, shape), gather_job{weight, rows, x, room, in_runs});
    return {room};
}
