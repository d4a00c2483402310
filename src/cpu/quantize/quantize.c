// Spreads quantizing over the threads.
#include "cpu/cpu.h"
#include "cpu/quantize/parts.h"
#include "cpu/quantize/runs.h"
#include "cpu/quantize/statistics.h"
#include "cpu/shuffle/permute.h"
#include "cpu/sweep.h"
#include "runtime/parallel.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

static float from_bits(int32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// FP8 blocks that span rows, and NVFP4's global scale, need their largest magnitude first. It is
// found for bands of `lanes` rows, which never straddle a block, and then merged.
struct maxima {
    const nib_matrix *weights;
    int32_t *bands; // [expert][band][column], and after merging [expert][scale row][column]
    int64_t band_count, columns;
    bool finite_only;
};

static void find_band_maxima(const struct sweep *sweep, int64_t expert, int64_t band,
                             void *unused) {
    (void)unused;
    const struct maxima *maxima = sweep->job;
    const nib_quantized *arrays = &sweep->view->arrays;
    int64_t width = maxima->columns > 1 ? sweep->view->format.block_columns : arrays->columns;
    int64_t first = band * sweep->tier->lanes;
    int32_t *found = maxima->bands + (expert * maxima->band_count + band) * maxima->columns;
    struct runs runs = matrix_runs(maxima->weights, expert * arrays->rows + first,
                                   smaller(sweep->tier->lanes, arrays->rows - first));
    for (int64_t c = 0; c < maxima->columns; c++, runs.data += width * dtype_bytes(runs.dtype)) {
        runs.length = smaller(width, arrays->columns - c * width);
        found[c] = largest_in(sweep->tier, runs, maxima->finite_only);
    }
}

// It merges in place: a block's entry never lies after that of its first band.
static void merge_maxima(void *argument, int worker) {
    (void)worker;
    const struct sweep *sweep = argument;
    const struct maxima *maxima = sweep->job;
    const struct view *view = sweep->view;
    bool global = view->format.has_global_scale;
    int64_t block_rows = global ? 0 : view->format.block_rows;
    int64_t bands_each = block_rows ? block_rows / sweep->tier->lanes : maxima->band_count;
    int32_t *merged = maxima->bands;
    for (int64_t expert = 0; expert < view->arrays.experts; expert++) {
        const int32_t *bands = maxima->bands + expert * maxima->band_count * maxima->columns;
        for (int64_t first = 0; first < maxima->band_count; first += bands_each)
            for (int64_t c = 0; c < maxima->columns; c++) {
                int64_t largest = 0;
                for (int64_t b = first; b < smaller(first + bands_each, maxima->band_count); b++)
                    largest = larger(largest, bands[b * maxima->columns + c]);
                *merged++ = (int32_t)largest;
            }
        if (!global) continue;
        view->arrays.global_scale[expert] =
            sweep->tier->quantize->global_scale_for(from_bits(merged[-1]));
    }
}

// Where it takes a pass, that has room for a maximum to each band at the start of the scratch.
static nib_status check_reach(nib_context *context, const nib_matrix *weights,
                              const struct view *view, const float *given) {
    float reach = nib_reach_of(view, weights->dtype), largest = 0;
    if (isinf(reach)) return NIB_OK;
    int64_t bands = divide_up(view->arrays.rows, context->tier->lanes), bits = 0;
    struct maxima maxima = {weights, context->scratch, bands, 1, true};
    nib_run_sweep(context, &(struct sweep){find_band_maxima, context->tier, view, &maxima, bands, 0,
                                           context->scratch});
    for (int64_t i = 0; i < view->arrays.experts * bands; i++) bits = larger(bits, maxima.bands[i]);
    largest = from_bits((int32_t)bits);
    for (int64_t i = 0; given && i < view->arrays.experts; i++) largest = fmaxf(largest, given[i]);
    if (largest <= reach) return NIB_OK;
    bool may_choose = view->format.scale == NIB_SCALE_FLOAT;
    return FAIL(context, NIB_UNSUPPORTED, "the weights reach %g, but %s%s holds at most %g%s",
                (double)largest, view->arrays.format, may_choose ? " with f16 scales" : "",
                (double)reach, may_choose ? "; choose bf16 or f32 as the scale dtype" : "");
}

struct plain_job {
    const struct quantize_job *job;
    struct cuts cuts;
    float reach;             // infinity unless the check was left until afterwards
    atomic_bool *is_suspect; // of passing it
};

// It looks while they are in cache. The rule of GGUF's blocks leaves a NaN scale for such weights.
static bool may_pass_reach(const struct tier *tier, const struct quantize_job *job, int64_t expert,
                           nib_range rows, float reach) {
    const struct view *view = job->target;
    struct runs runs = view->rule == RULE_FITTED
                           ? plane_runs(view, NIB_PLANE_SCALES, NIB_F16, expert, rows)
                           : matrix_runs(job->weights, expert * view->arrays.rows + rows.begin,
                                         rows.end - rows.begin);
    return !(from_bits(largest_in(tier, runs, false)) <= reach);
}

// The bands come first, and then the rows that go alone.
static void quantize_item(const struct sweep *sweep, int64_t expert, int64_t item, void *scratch) {
    const struct plain_job *plain = sweep->job;
    const struct cuts *cuts = &plain->cuts;
    const struct tier *tier = sweep->tier;
    const nib_quantized *arrays = &sweep->view->arrays;
    bool is_alone = item >= cuts->bands;
    int64_t first = is_alone ? cuts->first_alone + item - cuts->bands : item * tier->lanes;
    nib_range rows = {first, smaller(first + (is_alone ? 1 : tier->lanes), arrays->rows)};
    bool is_rest = !is_alone && first >= cuts->first_alone;
    if (is_rest && cuts->alone_columns == arrays->columns) return;

    struct quantize_job job = *plain->job;
    struct part part;
    if (is_rest || (is_alone && cuts->pieces)) {
        if (is_rest)
            nib_cut_rest(&job, cuts, expert, rows, &part);
        else
            nib_fold_row(&job, cuts, expert, first, &part);
        job.weights = &part.weights, job.target = &part.view;
        expert = 0, rows = (nib_range){0, part.weights.rows};
    }
    const nib_format *format = &job.target->format;
    if (!format->scale)
        convert_runs(
            tier,
            plane_runs(job.target, NIB_PLANE_CODES, element_dtype(format->element), expert, rows),
            matrix_runs(job.weights, expert * arrays->rows + first, rows.end - first));
    else if (is_alone && !cuts->pieces)
        tier->quantize->quantize_along(&job, expert, first, scratch);
    else
        tier->quantize->quantize_rows(&job, expert, rows.begin, scratch);
    if (!isinf(plain->reach) && may_pass_reach(tier, &job, expert, rows, plain->reach))
        atomic_store_explicit(plain->is_suspect, true, memory_order_relaxed);
}

// Returns whether the weights may pass `reach`.
static bool quantize_plainly(const nib_context *context, struct sweep sweep, struct cuts cuts,
                             float reach) {
    atomic_bool is_suspect = false;
    struct plain_job plain = {sweep.job, cuts, reach, &is_suspect};
    sweep.job = &plain;
    nib_run_sweep(context, &sweep);
    return is_suspect;
}

// Codes with a layout are made a line of tiles at a time, and moved while they are in cache.
struct arranging_job {
    const struct quantize_job *job;
    struct permutation line;
    struct shuffle_plan plan;
    int64_t gate_rows;
};

static void quantize_line(const struct sweep *sweep, int64_t expert, int64_t line, void *scratch) {
    const struct arranging_job *arranging = sweep->job;
    struct permutation move = arranging->line;
    int64_t first = line * GATE_RUN;
    struct view band = *sweep->view;
    nib_quantized *arrays = &band.arrays;
    nib_matrix weights = rows_of(*arranging->job->weights, expert * arrays->rows + first, GATE_RUN);
    arrays->rows = GATE_RUN;
    arrays->codes.data = move.from.data = scratch;
    arrays->scales.data = plane_row(&arrays->scales, expert, first);
    if (arrays->global_scale) arrays->global_scale += expert;
    struct place corner = {interleaved_row(arranging->gate_rows, first), 0};
    move.to.data += expert * move.to.expert_bytes + offset_of(&move.to, corner) / 8;
    struct quantize_job job = {&weights, &band, arranging->job->rounding, NULL, move.to.data};
    for (int64_t row = 0; row < GATE_RUN; row += sweep->tier->lanes)
        sweep->tier->quantize->quantize_rows(&job, 0, row,
                                             move.from.data + GATE_RUN * arrays->codes.row_bytes);
    nib_run_shuffle(&arranging->plan, &move);
}

static void arrange_lines(const struct permutation *codes, struct sweep *sweep,
                          struct arranging_job *arranging) {
    arranging->job = sweep->job;
    arranging->gate_rows = codes->from.gate_rows;
    arranging->line = *codes;
    arranging->line.from.gate_rows = 0;
    arranging->line.from.size.row = arranging->line.to.size.row = GATE_RUN;
    arranging->line.experts = 1;
    nib_plan_shuffle(sweep->tier, &arranging->line, &arranging->plan);
    sweep->step = quantize_line;
    sweep->job = arranging;
    sweep->items = codes->to.size.row / GATE_RUN;
    sweep->scratch_bytes += GATE_RUN * codes->from.line_bytes;
}

// With statistics the experts go one by one, since all the threads share an expert's factor.
struct calibrating_job {
    struct preparation preparation;
    const struct quantize_job *job;
    struct sweep sweep;
    struct statistics statistics;
    int64_t expert;
};

static void quantize_slab(const struct sweep *sweep, int64_t unused, int64_t slab, void *scratch) {
    (void)unused;
    const struct calibrating_job *calibrating = sweep->job;
    const struct quantize_kernels *kernels = sweep->tier->quantize;
    int64_t lanes = sweep->tier->lanes, first = slab * SLAB_BANDS * lanes;
    int64_t end = smaller(first + SLAB_BANDS * lanes, sweep->view->arrays.rows);
    if (calibrating->statistics.importance)
        kernels->quantize_slab(calibrating->job, &calibrating->statistics, calibrating->expert,
                               first, scratch);
    else
        for (int64_t row = first; row < end; row += lanes)
            kernels->quantize_rows(calibrating->job, calibrating->expert, row, scratch);
}

static void calibrate_experts(void *argument, int worker) {
    (void)worker;
    struct calibrating_job *calibrating = argument;
    const struct preparation *preparation = &calibrating->preparation;
    const nib_quantize_options *options = preparation->options;
    struct view one = *preparation->target;
    one.arrays.experts = 1;
    struct sweep sweep = calibrating->sweep;
    sweep.step = quantize_slab, sweep.view = &one, sweep.job = calibrating;
    bool is_shared = options->hessian ? options->hessian->rows == one.arrays.columns
                                      : options->importance->rows == 1;
    for (int64_t expert = 0; expert < preparation->target->arrays.experts; expert++) {
        if (!expert || !is_shared)
            calibrating->statistics = nib_prepare_statistics(preparation, expert);
        calibrating->expert = expert;
        nib_run_sweep(preparation->context, &sweep);
    }
}

nib_status nib_cpu_quantize(nib_context *context, const nib_matrix *weights,
                            const struct view *target, const nib_quantize_options *options,
                            const struct arrangement *arrangement) {
    const struct tier *tier = context->tier;
    bool is_calibrated = (options->importance || options->hessian) && target->format.scale;
    bool is_plain = !is_calibrated && !arrangement->codes.to.data;
    struct part whole = {*target, *weights}; // with the scales in scratch, if they have a layout
    if (is_plain && !arrangement->scales.to.data) nib_reshape_for_bands(tier->lanes, &whole);
    target = &whole.view, weights = &whole.weights;
    const nib_quantized *arrays = &target->arrays;
    bool spans_rows = target->format.scale == NIB_SCALE_FLOAT && target->format.block_rows != 1;
    int64_t bands = divide_up(arrays->rows, tier->lanes);
    struct maxima maxima = {.weights = weights,
                            .band_count = bands,
                            .columns = spans_rows ? target->sizes.scale_columns : 1,
                            .finite_only = target->format.has_global_scale};

    struct quantize_job job = {weights, target, options->rounding, NULL, NULL};
    int64_t window = quantizer_window(target), vectors = waiting_vectors(window);
    FOR_EACH_ROLE (role) vectors += waiting_entries(target, role, window);
    struct sweep sweep = {quantize_item, tier, target, &job, bands, vectors * tier->lanes * 4,
                          NULL};
    struct arranging_job arranging;
    if (arrangement->codes.to.data) arrange_lines(&arrangement->codes, &sweep, &arranging);
    // Scales with a layout are few, and all wait in scratch.
    struct permutation scales = arrangement->scales;
    int64_t maxima_bytes = round_up(arrays->experts * bands * maxima.columns * 4, CACHE_LINE);
    int64_t kept = round_up(maxima_bytes + scales.experts * scales.from.expert_bytes, CACHE_LINE);
    struct preparation preparation = {context, target, .options = options};
    struct arena arena = {0};
    if (is_calibrated) {
        job.rounding = NIB_ROUNDING_SEARCH;
        sweep.items = divide_up(bands, SLAB_BANDS);
        sweep.scratch_bytes = tier->quantize->slab_scratch(target); // more than a window's
        nib_lay_out_preparation(&preparation, &arena);
    }
    int workers = nib_workers_for(context, weights->rows * weights->columns, LEAST_ELEMENTS);
    struct cuts cuts = nib_plan_cuts(&job, tier->lanes, workers);
    if (is_plain) sweep.items += arrays->rows - cuts.first_alone;
    if (is_plain && !cuts.pieces && cuts.first_alone < arrays->rows)
        sweep.scratch_bytes = larger(sweep.scratch_bytes, (arrays->columns + UNIT) * 4);
    TRY(nib_reserve_sweep(context, &sweep, kept + (int64_t)arena.used));
    bool checks_later =
        is_plain && options->may_fill_on_failure && !options->largest && !scales.to.data;
    if (!checks_later) TRY(check_reach(context, weights, target, options->largest));
    if (scales.to.data)
        whole.view.arrays.scales.data = scales.from.data =
            (uint8_t *)context->scratch + maxima_bytes;

    if (options->global_scale) {
        memmove(arrays->global_scale, options->global_scale,
                (size_t)arrays->experts * sizeof(float));
    } else if (spans_rows || target->format.has_global_scale) {
        maxima.bands = context->scratch;
        struct sweep first_pass = {find_band_maxima, tier, target, &maxima, bands, 0,
                                   sweep.scratch};
        if (options->largest) {
            maxima.band_count = 1;
            memcpy(maxima.bands, options->largest, (size_t)arrays->experts * sizeof(float));
        } else {
            nib_run_sweep(context, &first_pass);
        }
        nib_run_workers(context, 1, merge_maxima, &first_pass);
        if (spans_rows) job.block_maxima = maxima.bands;
    }
    if (is_calibrated) {
        nib_lay_out_preparation(&preparation,
                                &(struct arena){.memory = (uint8_t *)context->scratch + kept});
        nib_run_workers(context, 1, calibrate_experts,
                        &(struct calibrating_job){preparation, &job, .sweep = sweep});
    } else if (!is_plain) {
        nib_run_sweep(context, &sweep);
    } else if (quantize_plainly(context, sweep, cuts,
                                checks_later ? nib_reach_of(target, weights->dtype) : INFINITY)) {
        TRY(check_reach(context, weights, target, NULL));
    }
    return scales.to.data ? nib_cpu_permute(context, &scales) : NIB_OK;
}
