// A context's state on a GPU, how calls queue work, and the back end's operations.
#ifndef NIB_CUDA_COMMON_GPU_H
#define NIB_CUDA_COMMON_GPU_H

#include "cuda/common/scalars.h"
#include "runtime/arena.h"

#include <nibblas/cuda.h>

constexpr int ARRIVALS = 1 << 12;
constexpr int MOST_LAUNCHED_EXPERTS = 65535; // a grid's second dimension

// Device memory that a context always has.
struct counters {
    uint32_t arrivals[ARRIVALS];           // of the blocks that split a tile; zero between launches
    int32_t maxima[MOST_LAUNCHED_EXPERTS]; // the quantizers' first pass
};

struct gpu {
    void *stream;
    device_traits traits;
    const struct kernel_family *family, *usual_family; // the second is for when no tuning names one
    struct cublas *cublas;                             // may be NULL
    struct counters *counters;
    nib_cuda_tuning tuning;
    int forced_tile; // or -1
};

// One call's work. After the first problem nothing more is queued, and close_queue reports it.
struct queue {
    nib_context *context;
    const struct gpu *gpu;
    int previous_device;
    const char *problem;
};

static inline queue open_queue(nib_context *context) {
    queue opened = {context, context->gpu, context->device, nullptr};
    opened.problem = nib_device_select(context->device, &opened.previous_device);
    return opened;
}

static inline nib_status close_queue(const queue &work) {
    int unused = 0;
    if (work.previous_device != work.context->device)
        (void)nib_device_select(work.previous_device, &unused);
    if (!work.problem) return NIB_OK;
    return FAIL(work.context, NIB_UNSUPPORTED, "CUDA failed on device %d: %s", work.context->device,
                work.problem);
}

static inline void fill(queue &work, void *memory, int byte, size_t bytes) {
    if (!work.problem) work.problem = nib_device_fill(memory, byte, bytes, work.gpu->stream);
}

template <typename Job>
static void launch(queue &work, void (*kernel)(Job), launch_shape shape, const Job &job) {
    static_assert(sizeof job <= MOST_PARAMETER_BYTES);
    // Always the device's limit, since contexts on other threads set the same attribute.
    if (!work.problem && shape.shared_bytes > DEFAULT_SHARED_BYTES)
        work.problem =
            nib_device_allow_shared((const void *)kernel, work.gpu->traits.most_shared_bytes);
    auto call = [](const void *function, const void *parameter) {
        ((void (*)(Job))function)(*(const Job *)parameter);
    };
    if (!work.problem)
        work.problem = nib_device_launch((const void *)kernel, call, shape, &job, sizeof job,
                                         work.gpu->stream);
}

// A thread for each of `count` items. Whatever fits in device memory fits in the grid.
static inline launch_shape threads_for(int64_t count, int block_threads, int shared_bytes = 0) {
    return {{(uint32_t)divide_up(count, block_threads), 1, 1}, block_threads, shared_bytes};
}

// The grid's first dimension is the row, and its second strides through that row's `items`.
static inline launch_shape rows_by_parts(int64_t rows, int64_t items, int block_threads) {
    constexpr int MOST_PARTS = 64;
    int64_t parts = smaller(divide_up(items, block_threads), MOST_PARTS);
    return {{(uint32_t)rows, (uint32_t)parts, 1}, block_threads, 0};
}

// Host integers reach the device as a kernel's parameter, which neither waits nor needs to last.
constexpr int PARAMETER_INTEGERS = 704;

extern "C" {
nib_status nib_cuda_quantize(nib_context *context, const nib_matrix *weights, const view *target,
                             const nib_quantize_options *options, const arrangement *layouts);
nib_status nib_cuda_dequantize(nib_context *context, const view *source, const nib_matrix *weights);

nib_status nib_cuda_plan_weight(nib_context *context, const view *source, nib_weight *plan);
nib_status nib_cuda_build_weight(nib_context *context, const view *source, const nib_weight *plan,
                                 nib_weight **built);
bool nib_cuda_has_same_groups(const nib_weight *weight, int64_t expert, const int32_t *g_idx);
void nib_cuda_release_handle(nib_weight *weight);
nib_status nib_cuda_pack(nib_context *context, const pack_job *given);
nib_status nib_cuda_read(nib_context *context, const pack_job *given);
void nib_cuda_read_order(const nib_weight *weight, int64_t expert, int32_t *g_idx);

nib_status nib_cuda_matmul(nib_context *context, const product *call);
size_t nib_cuda_matmul_scratch(const nib_context *context, const nib_weight *weight, int64_t rows);

nib_status nib_cuda_matmul_experts(nib_context *context, const product *call,
                                   const nib_routing *routing);
size_t nib_cuda_experts_scratch(const nib_context *context, const nib_weight *weight,
                                int64_t tokens, int64_t top_k);

nib_status nib_cuda_mlp(nib_context *context, const moe *layer);
size_t nib_cuda_mlp_scratch(const nib_context *context, const moe *layer);

nib_status nib_cuda_gather_rows(nib_context *context, const lookup *rows);
nib_status nib_cuda_dequantize_rows(nib_context *context, const lookup *rows);

nib_status nib_cuda_route(nib_context *context, const nib_matrix *logits,
                          const nib_routing *routing, const nib_route_options *options);
nib_status nib_cuda_repeat_heads(nib_context *context, const nib_heads *x, const nib_heads *y,
                                 nib_head_order order);
nib_status nib_cuda_permute(nib_context *context, const permutation *job);
}

#endif
