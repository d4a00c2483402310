// What the quantizers' kernels share: their job, how they read weights, and where bytes go.
#ifndef NIB_CUDA_COMMON_QUANTIZE_H
#define NIB_CUDA_COMMON_QUANTIZE_H

#include "cuda/common/planes.h"
#include "runtime/permutation.h"

// The experts of one launch, which its grid's second dimension counts.
struct quantize_job {
    view target;
    nib_matrix weights;
    nib_rounding rounding;
    int first_expert, experts;
    const float *given_global;
    const int32_t *maxima; // the bits of each one's largest magnitude, where a scale needs them
    arrangement layouts;
};

// One kernel takes the rules that need only a block's extremes, and the other all that fit a grid.
extern "C" void nib_cuda_quantize_by_extremes(queue &work, const quantize_job &job);
extern "C" void nib_cuda_quantize_by_fitting(queue &work, const quantize_job &job);

// A thread for each of `count` items in each expert.
static inline launch_shape threads_by_expert(const quantize_job &job, int64_t count,
                                             int block_threads, int shared_bytes = 0) {
    launch_shape shape = threads_for(count, block_threads, shared_bytes);
    shape.grid.y = (uint32_t)job.experts;
    return shape;
}

INLINE int expert_of(const quantize_job &job) { return job.first_expert + (int)block_index().y; }

// Some of a row's weights.
struct share {
    int row, column, count;
};

// Where the item lies, when an expert's rows are cut into shares of `width`. Past the last item
// the count is 0.
INLINE share share_of(const quantize_job &job, int64_t item, int width) {
    int columns = (int)job.weights.columns, per_row = (columns + width - 1) / width;
    int64_t row = item / per_row;
    if (row >= job.target.arrays.rows) return {};
    int column = (int)(item - row * per_row) * width;
    return {(int)row, column, min_int(width, columns - column)};
}

INLINE const uint8_t *weights_of(const quantize_job &job, share part) {
    return matrix_at(&job.weights, expert_of(job) * job.target.arrays.rows + part.row, part.column);
}

// Whether N registers can take the weights, in the widest accesses.
template <int N> INLINE bool fits_registers(const uint8_t *first, int count) {
    return count <= N && count % RUN == 0 && is_aligned<words4>(first);
}

// All the loads are in flight at once. A short share repeats its last run, which leaves its
// extremes as they are.
template <int N>
INLINE void load_runs(const uint8_t *first, nib_dtype dtype, int count, float (&values)[N]) {
    const words4 *source = (const words4 *)first;
    int last = (int)((uint32_t)count / RUN) - 1;
    if (dtype == NIB_F32) {
        words4 halves[2 * N / RUN];
        UNROLLED_FOR (i, 2 * N / RUN) halves[i] = source[2 * min_int(i / 2, last) + i % 2];
        UNROLLED_FOR (k, N) values[k] = as_float((vint)halves[k / 4].word[k % 4]);
        return;
    }
    words4 runs[N / RUN];
    UNROLLED_FOR (i, N / RUN) runs[i] = source[i ? min_int(i, last) : 0];
    auto pair = [&](int k) { return runs[k / RUN].word[k % RUN / 2]; };
    if (dtype == NIB_F16)
        UNROLLED_FOR (k, N) values[k] = half_of(NIB_F16, pair(k), k % 2);
    else
        UNROLLED_FOR (k, N) values[k] = half_of(NIB_BF16, pair(k), k % 2);
}

// Shows any number of weights, with their indices, a run at a time.
template <typename Visit>
INLINE void visit_runs(const uint8_t *first, nib_dtype dtype, int count, Visit visit) {
    ROLLED for (int k = 0; k < count; k += RUN) {
        float values[RUN];
        load_run(first + k * dtype_bytes(dtype), dtype, count - k, values);
        UNROLLED_FOR (i, RUN) {
            if (k + i < count) visit(k + i, values[i]);
        }
    }
}

// Shows each weight at least once, and leaves them in `values` if they fit.
template <int N, typename Visit>
INLINE void visit_share(const uint8_t *first, nib_dtype dtype, int count, float (&values)[N],
                        Visit visit) {
    if (!fits_registers<N>(first, count))
        return visit_runs(first, dtype, count, [&](int, float value) { visit(value); });
    load_runs(first, dtype, count, values);
    UNROLLED_FOR (k, N) visit(values[k]);
}

INLINE float largest_of(const quantize_job &job) {
    return job.maxima ? as_float(job.maxima[block_index().y]) : 0;
}

// A given scale comes before the rule's. The thread at an expert's first weight stores it.
INLINE float settle_global_scale(const quantize_job &job, share part, float by_rule) {
    float *stored = job.target.arrays.global_scale;
    float global = job.given_global ? job.given_global[expert_of(job)] : by_rule;
    if (part.row == 0 && part.column == 0 && job.given_global != stored)
        stored[expert_of(job)] = global;
    return global;
}

// Where a byte of a plane goes. Only the formats with byte scales can have a LAYOUT, and none
// splits a block's codes.
template <bool LAYOUT>
INLINE uint8_t *destination(const nib_plane &plane, const permutation &layout, int expert, int row,
                            int byte) {
    if (!LAYOUT || !layout.to.data) return plane_row(&plane, expert, row) + byte;
    return layout.to.data + expert * layout.to.expert_bytes +
           offset_of(&layout.to, {interleaved_row(layout.from.gate_rows, row), byte}) / 8;
}

template <bool LAYOUT> INLINE uint8_t *codes_of(const quantize_job &job, share part, int bits) {
    return destination<LAYOUT>(job.target.arrays.codes, job.layouts.codes, expert_of(job), part.row,
                               (int)((uint32_t)part.column / 8) * bits);
}

// Writes a plane's entries a word at a time.
struct entry_writer {
    uint8_t *next;
    int bits;
    uint32_t word;

    DEVICE void append(int k, uint32_t entry, bool is_last) {
        int shift = k * bits & 31, filled = shift + bits;
        word |= entry << shift;
        if (filled < 32 && !is_last) return;
        if (filled == 32 && is_aligned<uint32_t>(next))
            *(uint32_t *)next = word;
        else
            store_entry(next, (filled + 7) / 8, word);
        next += 4;
        word = 0;
    }
};

// `row` and `column` are those of the plane of scales.
template <bool LAYOUT>
INLINE void store_header(const quantize_job &job, int row, int column, vint scale, vint zero) {
    const view &target = job.target;
    int scale_bytes = (int)target.sizes.scale_bytes, zero_bytes = (int)target.sizes.zero_bytes;
    store_entry(destination<LAYOUT>(target.arrays.scales, job.layouts.scales, expert_of(job), row,
                                    column * scale_bytes),
                scale_bytes, scale);
    if (zero_bytes)
        store_entry(plane_row(&target.arrays.zeros, expert_of(job), row) + column * zero_bytes,
                    zero_bytes, zero);
}

#endif
