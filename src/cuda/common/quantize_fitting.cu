// Quantizes by the rules that fit a grid to all of a block's weights: searches, and GGUF's formats.
// Their sums must be taken in the CPU's order, so one thread runs the rule for each whole block.
#include "cuda/common/quantize.h"

// How the rules see a block. It may be a whole row, so neither side is held in registers.
struct stored_values {
    const void *array;
    nib_dtype dtype;
    DEVICE float operator[](int64_t k) const { return load_float(array, dtype, k); }
    DEVICE stored_values operator+(int64_t k) const {
        return {(const uint8_t *)array + k * dtype_bytes(dtype), dtype};
    }
};

struct code_writer {
    entry_writer low, high;
    int count;

    struct slot {
        code_writer &codes;
        int k;
        // NOLINTNEXTLINE(misc-unconventional-assign-operator)
        DEVICE void operator=(vint code) const {
            codes.low.append(k, code & ((1 << codes.low.bits) - 1), k + 1 == codes.count);
            if (codes.high.bits) codes.high.append(k, code >> codes.low.bits, k + 1 == codes.count);
        }
    };
    DEVICE slot operator[](int64_t k) { return {*this, (int)k}; }
};

using block_values = stored_values;
using block_codes = code_writer;
using block_entries = uint8_t *;

#include "format/rules.h"

constexpr int THREADS = 64;
constexpr int MOST_STAGED = 128; // longer blocks are read from global memory

ANYWHERE int block_width(const quantize_job &job) {
    int64_t columns = job.target.format.block_columns;
    return (int)(columns ? columns : round_up(job.weights.columns, RUN));
}

// An odd stride puts the threads' blocks in different banks.
ANYWHERE int staged_stride(int width) { return width + 1; }

// The threads read their blocks together, so that neighbouring lanes read neighbouring memory.
INLINE const float *stage(const quantize_job &job, share own, int width) {
    share *sources = (share *)shared_memory();
    float *staged = (float *)(sources + THREADS);
    sources[thread_index()] = own;
    sync_block();
    int runs = width / RUN, stride = staged_stride(width);
    for (int run = thread_index(); run < THREADS * runs; run += THREADS) {
        int owner = run / runs, k = run % runs * RUN;
        share whole = sources[owner];
        if (k >= whole.count) continue;
        float values[RUN];
        load_run(weights_of(job, {whole.row, whole.column + k}), job.weights.dtype, whole.count - k,
                 values);
        UNROLLED_FOR (i, RUN) staged[owner * stride + k + i] = values[i];
    }
    sync_block();
    return staged + thread_index() * stride;
}

// KIND is RULE_NONE for all the rules of quantize_block().
template <rule_kind KIND, bool STAGED>
static KERNEL(THREADS, 1) quantize_blocks(PARAMETER quantize_job job) {
    const view &target = job.target;
    const nib_quantized &arrays = target.arrays;
    int width = block_width(job), expert = expert_of(job);
    share part = share_of(job, global_thread(THREADS), width);
    block own = {{weights_of(job, part), job.weights.dtype}, part.count};
    if (STAGED) own.values = {stage(job, part, width), NIB_F32};
    if (!part.count) return;

    int low = target.format.planes[NIB_PLANE_CODES].bits;
    int high = KIND == RULE_ABSMAX ? 0 : target.format.bits - low;
    own.codes = {{codes_of<KIND == RULE_NONE>(job, part, low), low},
                 {plane_row(&arrays.high_bits, expert, part.row) + part.column * high / 8, high},
                 part.count};
    rule steps = rule_for(&target, job.weights.dtype, job.rounding);
    if (KIND == RULE_SUB_BLOCKS) {
        int group = part.column / (int)group_columns(&target.format);
        own.sub_scales = plane_row(&arrays.sub_scales, expert, part.row) + group;
        own.minimums = plane_row(&arrays.minimums, expert, part.row) + group;
        quantize_sub_blocks(steps, &target.format, &own);
    } else if (KIND == RULE_FITTED) {
        quantize_fitted(steps, &own);
    } else if (KIND == RULE_ABSMAX) {
        quantize_in_table(&steps, &own);
    } else {
        if (target.format.has_global_scale)
            steps.global = settle_global_scale(job, part, nvfp4_global_scale(largest_of(job)));
        quantize_block(&steps, &own);
    }
    store_header<KIND == RULE_NONE>(job, part.row, part.column / width, own.scale, own.zero);
}

void nib_cuda_quantize_by_fitting(queue &work, const quantize_job &job) {
    int width = block_width(job);
    rule_kind kind = job.target.rule;
    bool is_staged = width <= MOST_STAGED && kind != RULE_ABSMAX;
    auto *kernel = kind == RULE_SUB_BLOCKS ? quantize_blocks<RULE_SUB_BLOCKS, false>
                   : kind == RULE_FITTED   ? quantize_blocks<RULE_FITTED, true>
                   : kind == RULE_ABSMAX   ? quantize_blocks<RULE_ABSMAX, false>
                   : is_staged             ? quantize_blocks<RULE_NONE, true>
                                           : quantize_blocks<RULE_NONE, false>;
    int staged_bytes = THREADS * (int)(sizeof(share) + staged_stride(width) * sizeof(float));
    int64_t blocks = job.target.arrays.rows * divide_up(job.weights.columns, width);
    launch(work, kernel, threads_by_expert(job, blocks, THREADS, is_staged ? staged_bytes : 0),
           job);
}
