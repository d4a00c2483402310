// Quantizes with one thread to a block of weights, running the CPU's scale rules on scalars.
#include "cuda/common/codecs.h"
#include "cuda/common/planes.h"
#include "runtime/permutation.h"

// How the rules see a block. It may be a whole row, so neither side is held in registers.
struct block_values {
    const void *array;
    nib_dtype dtype;
    DEVICE float operator[](int64_t k) const { return load_float(array, dtype, k); }
    DEVICE block_values operator+(int64_t k) const {
        return {(const uint8_t *)array + k * dtype_bytes(dtype), dtype};
    }
};

using block_entries = uint8_t *;

struct block_codes {
    uint8_t *next;
    int bits, count;
    uint32_t word;

    struct slot {
        block_codes &codes;
        int k;
        // NOLINTNEXTLINE(misc-unconventional-assign-operator)
        DEVICE void operator=(vint code) const { codes.append(k, code); }
    };
    DEVICE slot operator[](int64_t k) { return {*this, (int)k}; }

    DEVICE void append(int k, vint code) {
        if (k >= count) return;
        int shift = k * bits & 31, filled = shift + bits;
        word |= (uint32_t)code << shift;
        if (filled < 32 && k + 1 < count) return;
        if (filled == 32 && is_aligned<uint32_t>(next))
            *(uint32_t *)next = word;
        else
            store_entry(next, (filled + 7) / 8, word);
        next += 4;
        word = 0;
    }
};

#include "format/rules.h"

constexpr int THREADS = 64;
constexpr int MOST_STAGED = 128; // longer blocks are read from global memory
constexpr int PART = 32;         // a thread's share of a block whose extremes are known
constexpr int SWEEP = 2048;      // the most columns that a warp searches for the largest magnitude

// A band is the rows that share an entry of `maxima`. Rows and bands count through all experts.
struct rows_job {
    view target;
    nib_matrix weights;
    nib_rounding rounding;
    const float *given_global;
    int64_t first_row, rows;
    int width; // of a thread's share

    int32_t *maxima; // [band - first_band][band_columns][entries]; NULL if there is no first pass
    int entries;     // 1 for the largest magnitude, 2 for the ends of an integer group
    int sweep_width; // of a warp's share
    int64_t first_band, band_rows, bands_per_expert, band_columns;

    arrangement layouts;
};

// Where the item lies, when rows are cut into shares of `width`.
struct share {
    int64_t flat_row, expert, row;
    int column, count; // none past the last item
};

INLINE share share_of(const rows_job &job, int64_t item, int width) {
    int64_t columns = job.weights.columns, per_row = divide_up(columns, width);
    int64_t flat_row = job.first_row + item / per_row, rows = job.target.arrays.rows;
    int column = (int)(item % per_row) * width;
    int count = item < job.rows * per_row ? (int)smaller(width, columns - column) : 0;
    return {flat_row, flat_row / rows, flat_row % rows, column, count};
}

INLINE int32_t *maximum_for(const rows_job &job, share place) {
    int64_t band = place.expert * job.bands_per_expert + place.row / job.band_rows;
    int64_t column = job.band_columns > 1 ? scale_column(&job.target, place.column) : 0;
    return job.maxima + ((band - job.first_band) * job.band_columns + column) * job.entries;
}

// Shows each of a warp's values to one of its lanes.
template <typename Visit> INLINE void sweep(const rows_job &job, share place, Visit visit) {
    for (int k = lane_index() * RUN; k < place.count; k += WARP * RUN) {
        float values[RUN];
        load_run(matrix_at(&job.weights, place.flat_row, place.column + k), job.weights.dtype,
                 place.count - k, values);
        UNROLLED_FOR (i, RUN) {
            if (k + i < place.count) visit(values[i]);
        }
    }
}

// A global scale ignores what is not finite.
static KERNEL(THREADS, 1) find_maxima(PARAMETER rows_job job) {
    share place = share_of(job, global_thread(THREADS) / WARP, job.sweep_width);
    if (!place.count) return;
    int32_t limit = job.target.format.has_global_scale ? F32_INFINITY - 1 : F32_MAGNITUDE;
    int32_t largest = 0;
    sweep(job, place, [&](float value) {
        if (magnitude_bits(value) <= limit) largest = max_int(largest, magnitude_bits(value));
    });
    largest = warp_max(largest);
    if (lane_index() == 0) atomic_max(maximum_for(job, place), largest);
}

// A warp has a whole group to itself.
static KERNEL(THREADS, 1) find_ends(PARAMETER rows_job job) {
    share place = share_of(job, global_thread(THREADS) / WARP, job.sweep_width);
    if (!place.count) return;
    int32_t low = INT32_MAX, high = INT32_MIN;
    sweep(job, place, [&](float value) {
        low = min_int(low, ordered(as_int(value)));
        high = max_int(high, ordered(as_int(value)));
    });
    low = ~warp_max(~low);
    high = warp_max(high);
    if (lane_index() != 0) return;
    maximum_for(job, place)[0] = ordered(low);
    maximum_for(job, place)[1] = ordered(high);
}

struct staging {
    const uint8_t *values;
    int count;
};

// There is room for a group's two ends, and an odd stride puts the threads' blocks in different
// banks.
ANYWHERE int staged_bytes(int width) {
    return THREADS * (int)(sizeof(staging) + (width + 3) * sizeof(float));
}

// The threads read their blocks together, so that neighbouring lanes read neighbouring memory.
INLINE float *stage(const rows_job &job, staging own) {
    staging *sources = (staging *)shared_memory();
    float *staged = (float *)(sources + THREADS);
    sources[thread_index()] = own;
    sync_block();
    int runs = job.width / RUN, stride = job.width + 3;
    for (int run = thread_index(); run < THREADS * runs; run += THREADS) {
        int owner = run / runs, k = run % runs * RUN;
        if (k >= sources[owner].count) continue;
        float values[RUN];
        load_run(sources[owner].values + k * dtype_bytes(job.weights.dtype), job.weights.dtype,
                 sources[owner].count - k, values);
        UNROLLED_FOR (i, RUN) staged[owner * stride + k + i] = values[i];
    }
    sync_block();
    return staged + thread_index() * stride;
}

INLINE float settle_global_scale(const rows_job &job, share place) {
    float *stored = job.target.arrays.global_scale;
    float global = job.given_global ? job.given_global[place.expert]
                                    : nvfp4_global_scale(as_float(*maximum_for(job, place)));
    if (place.row == 0 && place.column == 0 && job.given_global != stored)
        stored[place.expert] = global;
    return global;
}

// Where a byte of a plane goes. No layout splits a block's codes.
INLINE uint8_t *destination(const nib_plane &plane, const permutation &layout, int64_t expert,
                            int64_t row, int64_t byte) {
    if (!layout.to.data) return plane_row(&plane, expert, row) + byte;
    return layout.to.data + expert * layout.to.expert_bytes +
           offset_of(&layout.to, {interleaved_row(layout.from.gate_rows, row), byte}) / 8;
}

// The thread at a block's first element does it.
INLINE void store_header(const rows_job &job, share place, const block &done) {
    const view &target = job.target;
    int64_t block_rows = target.format.block_rows, block_columns = target.format.block_columns;
    if ((block_rows ? place.row % block_rows : place.row) != 0) return;
    if ((block_columns ? place.column % block_columns : place.column) != 0) return;
    int64_t row = scale_row(&target, place.row), group = scale_column(&target, place.column);
    int scale_bytes = (int)target.sizes.scale_bytes, zero_bytes = (int)target.sizes.zero_bytes;
    store_entry(destination(target.arrays.scales, job.layouts.scales, place.expert, row,
                            group * scale_bytes),
                scale_bytes, done.scale);
    if (zero_bytes)
        store_entry(plane_row(&target.arrays.zeros, place.expert, row) + group * zero_bytes,
                    zero_bytes, done.zero);
}

template <bool STAGED> static KERNEL(THREADS, 1) quantize_blocks(PARAMETER rows_job job) {
    const view &target = job.target;
    const nib_format &format = target.format;
    share place = share_of(job, global_thread(THREADS), job.width);
    const uint8_t *first =
        place.count ? matrix_at(&job.weights, place.flat_row, place.column) : nullptr;
    block_values values = {first, job.weights.dtype};
    float *staged = STAGED ? stage(job, {first, place.count}) : nullptr;
    if (STAGED) values = {staged, NIB_F32};
    if (!place.count) return;

    uint8_t *codes = destination(target.arrays.codes, job.layouts.codes, place.expert, place.row,
                                 place.column * format.bits / 8);
    block own = {values, place.count, {codes, format.bits, place.count}};
    if (format.scale == NIB_SCALE_NONE) {
        for (int k = 0; k < place.count; k++)
            own.codes[k] = encode_float(element_dtype(format.element), values[k]);
        return;
    }
    // With the whole group's ends beside it, a part gets the group's grid. Their codes are dropped.
    if (STAGED && job.entries == 2)
        UNROLLED_FOR (i, 2) staged[own.count++] = as_float(maximum_for(job, place)[i]);
    rule steps = rule_for(&target, job.weights.dtype, job.rounding);
    if (format.has_global_scale) steps.global = settle_global_scale(job, place);
    if (job.maxima) steps.largest = maximum_for(job, place);
    quantize_block(&steps, &own);
    store_header(job, place, own);
}

static KERNEL(THREADS, 1) quantize_divided_blocks(PARAMETER rows_job job) {
    const view &target = job.target;
    const nib_quantized &arrays = target.arrays;
    share place = share_of(job, global_thread(THREADS), job.width);
    if (!place.count) return;
    int bits = target.format.bits, group = place.column / (int)group_columns(&target.format);
    block own = {
        .values = {matrix_at(&job.weights, place.flat_row, place.column), job.weights.dtype},
        .count = place.count,
        .codes = {plane_row(&arrays.codes, place.expert, place.row) + place.column * bits / 8, bits,
                  place.count},
        .sub_scales = plane_row(&arrays.sub_scales, place.expert, place.row) + group,
        .minimums = plane_row(&arrays.minimums, place.expert, place.row) + group,
    };
    quantize_sub_blocks(rule_for(&target, job.weights.dtype, job.rounding), &target.format, &own);
    store_header(job, place, own);
}

static void launch_blocks(queue &work, const rows_job &job) {
    int64_t shares = job.rows * divide_up(job.weights.columns, job.width);
    if (has_sub_blocks(&job.target.format))
        launch(work, quantize_divided_blocks, threads_for(shares, THREADS), job);
    else if (job.width <= MOST_STAGED)
        launch(work, quantize_blocks<true>, threads_for(shares, THREADS, staged_bytes(job.width)),
               job);
    else
        launch(work, quantize_blocks<false>, threads_for(shares, THREADS), job);
}

// As many bands at a time as the context has maxima for.
static void launch_bands(queue &work, rows_job job, const float *given_largest) {
    const view &target = job.target;
    bool global = target.format.has_global_scale;
    int64_t rows = target.arrays.rows;
    job.band_rows = global || !target.format.block_rows ? rows : target.format.block_rows;
    job.bands_per_expert = divide_up(rows, job.band_rows);
    job.band_columns = global ? 1 : target.sizes.scale_columns;
    job.entries = is_integer(target.format.element) ? 2 : 1;
    job.maxima = given_largest ? (int32_t *)given_largest : work.gpu->counters->maxima;
    if (given_largest) return launch_blocks(work, job);
    int64_t block_columns = global ? 0 : target.format.block_columns;
    int64_t widest = job.entries == 2 ? job.weights.columns : SWEEP;
    job.sweep_width = (int)(block_columns ? block_columns : widest);
    int64_t band_entries = job.band_columns * job.entries;
    int64_t bands = target.arrays.experts * job.bands_per_expert;
    for (int64_t end = 0; job.first_band < bands; job.first_band = end, job.first_row += job.rows) {
        end = smaller(job.first_band + MAXIMA / band_entries, bands);
        job.rows = end / job.bands_per_expert * rows + end % job.bands_per_expert * job.band_rows -
                   job.first_row;
        fill(work, job.maxima, 0, (end - job.first_band) * band_entries * sizeof(int32_t));
        int64_t sweeps = job.rows * divide_up(job.weights.columns, job.sweep_width);
        launch(work, job.entries == 2 ? find_ends : find_maxima,
               threads_for(sweeps * WARP, THREADS), job);
        launch_blocks(work, job);
    }
}

nib_status nib_cuda_quantize(nib_context *context, const nib_matrix *weights, const view *target,
                             const nib_quantize_options *options, const arrangement *layouts) {
    const nib_format &format = target->format;
    if (!has_decoder(format) || target->rule == RULE_FITTED)
        return FAIL(context, NIB_UNSUPPORTED, "no GPU kernel makes %s", target->arrays.format);
    int64_t width = format.block_columns ? format.block_columns : round_up(weights->columns, RUN);
    // A plain rule needs only a block's extremes, so after a first pass threads can share a block.
    bool plain = options->rounding != NIB_ROUNDING_SEARCH;
    bool in_parts = format.scale == NIB_SCALE_FLOAT &&
                    (format.block_rows != 1 || (plain && width > MOST_STAGED));
    if (in_parts || format.scale == NIB_SCALE_NONE)
        width = format.block_columns % PART ? UNIT : PART;
    rows_job job = {*target, *weights,      options->rounding, options->global_scale,
                    0,       weights->rows, (int)width};
    job.layouts = *layouts;
    queue work = open_queue(context);
    const permutation &scales = layouts->scales;
    if (scales.to.expert_bytes > scales.from.expert_bytes)
        fill(work, scales.to.data, scales.fill, scales.experts * scales.to.expert_bytes);
    if (in_parts || (format.has_global_scale && !options->global_scale))
        launch_bands(work, job, options->largest);
    else
        launch_blocks(work, job);
    return close_queue(work);
}
