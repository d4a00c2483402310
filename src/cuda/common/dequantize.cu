// Expands plain arrays, to the same bytes as on the CPU.
#include "cuda/common/planes.h"

constexpr int THREADS = 256;

// Some columns of some rows, which are counted through all experts.
struct window_job {
    view source;
    nib_matrix weights;
    const int32_t *ids; // of the source's rows; NULL if they are all in order
    int64_t first_row, rows;
    int first_column, columns;
    int32_t g_idx[PARAMETER_INTEGERS]; // of those columns, under act-order
};

template <bool DIVIDED> static KERNEL(THREADS, 1) dequantize_runs(PARAMETER window_job job) {
    const view &source = job.source;
    int64_t item = global_thread(THREADS), runs = divide_up(job.columns, RUN);
    if (item >= job.rows * runs) return;
    int64_t flat_row = job.first_row + item / runs;
    int64_t id = job.ids ? job.ids[flat_row] : flat_row;
    bool exists = id >= 0 && id < source.arrays.experts * source.arrays.rows;
    if (!exists) id = 0;
    int64_t expert = id / source.arrays.rows, row = id % source.arrays.rows;
    int offset = (int)(item % runs) * RUN, column = job.first_column + offset;
    int count = min_int(RUN, job.columns - offset);

    // Without act-order, a run crosses at most one boundary.
    int width = (int)group_columns(&source.format);
    int start = width ? (int)source.column_phase % width + column : 0;
    int first_group = width ? start / width : 0, in_first = width ? width - start % width : RUN;
    float global = global_scale(&source, expert);
    code_row codes = code_row_of(source, expert, row);
    grid values = {};
    uint32_t bits[RUN] = {};
    int loaded = -1;
    UNROLLED_FOR (i, RUN) {
        if (i >= count) continue;
        int group = source.arrays.g_idx ? job.g_idx[offset + i] : first_group + (i >= in_first);
        if (group != loaded)
            values = decode_group(source, load_group<DIVIDED>(source, expert, row, group));
        loaded = group;
        uint32_t code = code_at(source, codes, column + i);
        float value = exists ? value_of(source.format, values, global, code) : NAN;
        bits[i] = encode_float(job.weights.dtype, value);
    }
    uint8_t *target = matrix_at(&job.weights, flat_row, column);
    if (job.weights.dtype == NIB_F32) return store_some<RUN>(target, count, bits);
    uint16_t halves[RUN];
    UNROLLED_FOR (i, RUN) halves[i] = (uint16_t)bits[i];
    store_some<RUN>(target, count, halves);
}

nib_status nib_cuda_dequantize_rows(nib_context *context, const lookup *rows) {
    const view *source = rows->source;
    queue work = open_queue(context);
    int columns = (int)source->arrays.columns;
    int width = source->arrays.g_idx ? PARAMETER_INTEGERS : columns;
    window_job job = {.source = *source, .weights = rows->y, .ids = rows->ids};
    job.rows = rows->y.rows / order_count(source);
    for (int64_t order = 0; order < order_count(source); order++) {
        job.first_row = order * job.rows;
        for (job.first_column = 0; job.first_column < columns; job.first_column += width) {
            job.columns = (int)smaller(width, columns - job.first_column);
            if (const int32_t *g_idx = expert_g_idx(source, order))
                memcpy(job.g_idx, g_idx + job.first_column, job.columns * sizeof *g_idx);
            launch(work,
                   has_sub_blocks(&source->format) ? dequantize_runs<true> : dequantize_runs<false>,
                   threads_for(job.rows * divide_up(job.columns, RUN), THREADS), job);
        }
    }
    return close_queue(work);
}

nib_status nib_cuda_dequantize(nib_context *context, const view *source,
                               const nib_matrix *weights) {
    lookup all = {.source = source, .y = *weights};
    return nib_cuda_dequantize_rows(context, &all);
}
