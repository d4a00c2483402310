#include "cuda/common/gpu.h"

constexpr int THREADS = 256;

// Either order writes each run of the source several times in a row.
struct runs_job {
    const void *x;
    void *y;
    int64_t bytes, run_bytes, copies;
};

template <typename Word> static KERNEL(THREADS, 1) repeat_runs(PARAMETER runs_job job) {
    int64_t index = global_thread(THREADS), run_words = job.run_bytes / (int64_t)sizeof(Word);
    if (index >= job.bytes / (int64_t)sizeof(Word)) return;
    Word word = ((const Word *)job.x)[index];
    Word *target = (Word *)job.y + index + index / run_words * run_words * (job.copies - 1);
    for (int64_t copy = 0; copy < job.copies; copy++) target[copy * run_words] = word;
}

template <typename Word> static bool repeat_as(queue &work, const runs_job &job) {
    int64_t size = sizeof(Word);
    if (!is_aligned<Word>(job.x) || !is_aligned<Word>(job.y) || job.run_bytes % size) return false;
    launch(work, repeat_runs<Word>, threads_for(job.bytes / size, THREADS), job);
    return true;
}

nib_status nib_cuda_repeat_heads(nib_context *context, const nib_heads *x, const nib_heads *y,
                                 nib_head_order order) {
    runs_job job = {x->data, y->data, x->tokens * x->heads * x->head_bytes,
                    (order == NIB_TILED ? x->heads : 1) * x->head_bytes, y->heads / x->heads};
    queue work = open_queue(context);
    if (!repeat_as<words4>(work, job) && !repeat_as<uint32_t>(work, job))
        repeat_as<uint8_t>(work, job);
    return close_queue(work);
}
