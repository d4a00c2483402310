#include "cuda/common/product.h"

constexpr int THREADS = 256;

struct gather_job {
    packed weight;
    row_list rows;
    operand x;
    uint32_t *pairs;
};

static KERNEL(THREADS, 1) gather_pairs(PARAMETER gather_job job) {
    int row = (int)block_index().x, pair = (int)block_index().y * THREADS + thread_index();
    int pairs = positions_of(job.weight) / 2;
    int expert = job.rows.experts ? job.rows.experts[row] : 0;
    if (pair >= pairs || expert == job.weight.experts) return;
    const uint16_t *x = (const uint16_t *)matrix_at(&job.x.matrix, mapped_row(job.x.map, row), 0);
    ROLLED for (; pair < pairs; pair += (int)grid_size().y * THREADS) {
        uint32_t both = 0;
        UNROLLED_FOR (half, 2) {
            int input = input_at(job.weight, expert, 2 * pair + half);
            if (input >= 0) both |= (uint32_t)x[input] << 16 * half;
        }
        job.pairs[(int64_t)row * pairs + pair] = both;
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
    if (!needs_gathering(weight, x.matrix)) return x;
    launch(work, gather_pairs, rows_by_parts(rows.count, positions_of(weight) / 2, THREADS),
           gather_job{weight, rows, x, (uint32_t *)room.data});
    room.dtype = x.matrix.dtype;
    return {room, {}};
}
