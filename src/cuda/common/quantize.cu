// Quantizes with the CPU's scale rules: finds what depends on a whole expert, and chooses a kernel.
#include "cuda/common/quantize.h"

constexpr int THREADS = 256, SHARE = 32, TURNS = 4;

// A global scale ignores what is not finite. The blocks go backwards, to leave in the cache what
// the next kernel reads first.
static KERNEL(THREADS, 4) find_maxima(PARAMETER quantize_job job) {
    int32_t limit = job.target.format.has_global_scale ? F32_INFINITY - 1 : F32_MAGNITUDE;
    int64_t first = (int64_t)(grid_size().x - 1 - block_index().x) * TURNS * THREADS;
    int32_t largest = 0;
    ROLLED for (int item = thread_index(); item < TURNS * THREADS; item += THREADS) {
        share part = share_of(job, first + item, SHARE);
        if (!part.count) break;
        float values[SHARE];
        visit_share(weights_of(job, part), job.weights.dtype, part.count, values, [&](float value) {
            if (magnitude_bits(value) <= limit) largest = max_int(largest, magnitude_bits(value));
        });
    }
    int32_t *of_warps = (int32_t *)shared_memory();
    largest = warp_max(largest);
    if (lane_index() == 0) of_warps[warp_index()] = largest;
    sync_block();
    if (warp_index() != 0) return;
    largest = warp_max(of_warps[lane_index() % (THREADS / WARP)]);
    if (lane_index() == 0) atomic_max((int32_t *)job.maxima + block_index().y, largest);
}

static const int32_t *queue_maxima(queue &work, quantize_job job) {
    int32_t *maxima = work.gpu->counters->maxima;
    job.maxima = maxima;
    fill(work, maxima, 0, job.experts * sizeof *maxima);
    int64_t shares = job.target.arrays.rows * divide_up(job.weights.columns, SHARE);
    launch(
        work, find_maxima,
        threads_by_expert(job, divide_up(shares, TURNS), THREADS, THREADS / WARP * sizeof *maxima),
        job);
    return maxima;
}

// No search is made for a block that spans rows. Rare formats go this way even without one.
static bool fits_grids(const view &target, nib_rounding rounding) {
    if (is_fitted(target.rule) || target.rule == RULE_ABSMAX || is_odd_integer(&target.format))
        return true;
    return rounding == NIB_ROUNDING_SEARCH && target.format.scale && target.format.block_rows == 1;
}

nib_status nib_cuda_quantize(nib_context *context, const nib_matrix *weights, const view *target,
                             const nib_quantize_options *options, const arrangement *layouts) {
    quantize_job job = {*target, *weights, options->rounding};
    job.given_global = options->global_scale;
    job.layouts = *layouts;
    queue work = open_queue(context);
    const permutation &scales = layouts->scales;
    if (scales.to.expert_bytes > scales.from.expert_bytes)
        fill(work, scales.to.data, scales.fill, scales.experts * scales.to.expert_bytes);
    for (; job.first_expert < target->arrays.experts; job.first_expert += job.experts) {
        job.experts =
            (int)smaller(target->arrays.experts - job.first_expert, MOST_LAUNCHED_EXPERTS);
        if (options->largest)
            job.maxima = (const int32_t *)options->largest + job.first_expert;
        else if (is_scaled_whole(&target->format) && !options->global_scale)
            job.maxima = queue_maxima(work, job);
        if (fits_grids(*target, options->rounding))
            nib_cuda_quantize_by_fitting(work, job);
        else
            nib_cuda_quantize_by_extremes(work, job);
    }
    return close_queue(work);
}
