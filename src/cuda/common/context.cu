#include "cuda/common/product.h"
#include "runtime/options.h"

#include <inttypes.h>
#include <stdlib.h>

constexpr int LEAST_CAPABILITY = 80;

// The first is the default. Hopper's takes that place on its card once it has passed on one.
static const kernel_family *family_at(size_t index) {
    return index == 0 ? nib_cuda_sm80_family() : index == 1 ? nib_cuda_sm90_family() : nullptr;
}

static bool suits(const kernel_family *family, const device_traits &traits) {
    return traits.capability >= family->least_capability &&
           traits.capability <= family->most_capability;
}

static nib_status find_family(nib_context *context, const char *name, const kernel_family **found) {
    for (size_t i = 0; (*found = family_at(i)); i++)
        if (strcmp(name, (*found)->name) == 0) return NIB_OK;
    return FAIL(context, NIB_INVALID_ARGUMENT,
                "unknown family of kernels \"%.64s\"; expected sm80 or sm90", name);
}

static nib_status find_usual_family(nib_context *context, const device_traits &traits,
                                    const kernel_family **found) {
    const char *name = getenv("NIBBLAS_CUDA_FAMILY");
    if (name && *name) TRY(find_family(context, name, found));
    if (!name || !*name || !suits(*found, traits)) *found = family_at(0);
    return NIB_OK;
}

static void close_gpu(nib_context *context) {
    queue work = open_queue(context);
    if (context->gpu->cublas) nib_cublas_close(context->gpu->cublas);
    if (context->gpu->counters)
        context->allocator.release(context->allocator.state, context->gpu->counters);
    (void)close_queue(work);
    free(context->gpu);
}

static const backend CUDA_BACKEND = {
    .name = "cuda",
    .on_host = false,
    .quantize = nib_cuda_quantize,
    .dequantize = nib_cuda_dequantize,
    .plan_weight = nib_cuda_plan_weight,
    .build_weight = nib_cuda_build_weight,
    .has_same_groups = nib_cuda_has_same_groups,
    .pack = nib_cuda_pack,
    .read = nib_cuda_read,
    .read_order = nib_cuda_read_order,
    .matmul = nib_cuda_matmul,
    .matmul_experts = nib_cuda_matmul_experts,
    .mlp = nib_cuda_mlp,
    .matmul_scratch = nib_cuda_matmul_scratch,
    .experts_scratch = nib_cuda_experts_scratch,
    .mlp_scratch = nib_cuda_mlp_scratch,
    .gather_rows = nib_cuda_gather_rows,
    .dequantize_rows = nib_cuda_dequantize_rows,
    .route = nib_cuda_route,
    .repeat_heads = nib_cuda_repeat_heads,
    .permute = nib_cuda_permute,
    .reserve_for_pack = nullptr,
    .release_handle = nib_cuda_release_handle,
    .close = close_gpu,
};

// The state is the device's number, since a weight may outlive its context.
template <typename Action> static void on_device(void *state, Action action) {
    int previous = 0;
    if (nib_device_select((int)(intptr_t)state, &previous)) return;
    action();
    (void)nib_device_select(previous, &previous);
}

// A graph's first call may be the first on its stream, or the largest so far.
template <typename Action> static void despite_capture(Action action) {
    int mode = RELAXED_CAPTURE;
    nib_device_swap_capture_mode(&mode);
    action();
    nib_device_swap_capture_mode(&mode);
}

static void *allocate_by_default(void *state, size_t bytes, size_t) {
    void *memory = nullptr;
    on_device(state, [&] { despite_capture([&] { memory = nib_device_allocate(bytes); }); });
    return memory;
}

static void release_by_default(void *state, void *memory) {
    on_device(state, [&] { nib_device_release(memory); });
}

static nib_status check_device(nib_context *context, int device, device_traits *traits) {
    REQUIRE(context, device >= 0, "device is %d; it must be at least 0", device);
    if (const char *problem = nib_device_describe(device, traits))
        return FAIL(context, NIB_UNSUPPORTED, "CUDA device %d is not available: %s", device,
                    problem);
    if (traits->capability >= LEAST_CAPABILITY) return NIB_OK;
    return FAIL(context, NIB_UNSUPPORTED,
                "CUDA device %d has compute capability %d.%d; nibblas needs 8.0 or later", device,
                traits->capability / 10, traits->capability % 10);
}

// It waits for the counters to be cleared, so that any stream may come next.
static nib_status start_gpu(nib_context *context, bool with_cublas) {
    gpu *state = context->gpu;
    const nib_allocator &allocator = context->allocator;
    state->counters = (counters *)allocator.allocate(allocator.state, sizeof(counters), CACHE_LINE);
    if (!state->counters)
        return FAIL(context, NIB_OUT_OF_MEMORY, "cannot allocate %zu bytes on CUDA device %d",
                    sizeof(counters), context->device);
    queue work = open_queue(context);
    despite_capture([&] {
        if (!work.problem)
            work.problem = nib_device_clear(state->counters, sizeof(counters), state->stream);
        if (!work.problem && with_cublas) state->cublas = nib_cublas_open();
    });
    return close_queue(work);
}

// Turns a CPU context into a GPU's, or leaves it as it was.
static nib_status move_to_gpu(nib_context *context, const nib_cuda_options *given) {
    nib_cuda_options options;
    device_traits traits;
    TRY(read_options(context, given, &options, sizeof options));
    TRY(check_allocator(context, &options.allocator));
    TRY(check_device(context, options.device, &traits));
    const kernel_family *family = nullptr;
    TRY(find_usual_family(context, traits, &family));

    nib_context moved = *context;
    moved.backend = &CUDA_BACKEND;
    moved.tier = nullptr;
    moved.device = options.device;
    moved.allocator = options.allocator;
    if (!moved.allocator.allocate) // NOLINTNEXTLINE(performance-no-int-to-ptr)
        moved.allocator = {allocate_by_default, release_by_default, (void *)(intptr_t)moved.device};
    moved.gpu = (gpu *)malloc(sizeof(gpu));
    if (!moved.gpu) return FAIL(context, NIB_OUT_OF_MEMORY, "cannot allocate a CUDA context");
    *moved.gpu = {.stream = options.stream,
                  .traits = traits,
                  .family = family,
                  .usual_family = family,
                  .forced_tile = -1};
    nib_status status = start_gpu(&moved, !options.without_cublas);
    if (status == NIB_OK) {
        *context = moved;
    } else {
        memcpy(context->message, moved.message, MESSAGE_BYTES);
        close_gpu(&moved);
    }
    return status;
}

nib_status nib_cuda_context_create(const nib_cuda_options *options, nib_context **context) {
    nib_context_options host = {.size = sizeof host, .threads = 1, .isa = "portable"};
    TRY(nib_context_create(&host, context));
    return move_to_gpu(*context, options);
}

static nib_status check_on_gpu(nib_context *context) {
    REQUIRE_CONTEXT(context);
    REQUIRE(context, context->gpu, "the context's back end is %s, not cuda",
            context->backend->name);
    return NIB_OK;
}

nib_status nib_cuda_set_stream(nib_context *context, void *stream) {
    TRY(check_on_gpu(context));
    context->gpu->stream = stream;
    return NIB_OK;
}

const char *nib_cuda_tile_at(size_t index) {
    for (size_t i = 0; const kernel_family *family = family_at(i); i++)
        for (size_t tile = 0; const char *name = family->tile_at(tile).name; tile++)
            if (index-- == 0) return name;
    return nullptr;
}

nib_status nib_cuda_set_tuning(nib_context *context, const nib_cuda_tuning *tuning) {
    TRY(check_on_gpu(context));
    nib_cuda_tuning chosen;
    TRY(read_options(context, tuning, &chosen, sizeof chosen));
    int tile = -1;
    const kernel_family *named = nullptr, *of_tile = nullptr;
    for (size_t i = 0; const kernel_family *family = family_at(i); i++) {
        for (int t = 0; const char *name = family->tile_at(t).name; t++)
            if (chosen.tile && strcmp(chosen.tile, name) == 0) tile = t, of_tile = family;
    }
    if (chosen.family) TRY(find_family(context, chosen.family, &named));
    REQUIRE(context, tile >= 0 || !chosen.tile, "unknown tile \"%.64s\"; see nib_cuda_tile_at",
            chosen.tile);
    REQUIRE(context, chosen.splits >= 0 && chosen.splits <= MOST_SPLITS,
            "splits is %d; expected 0 to %d", chosen.splits, MOST_SPLITS);
    REQUIRE(context, chosen.cublas_rows >= 0 && chosen.strip_outputs >= 0 && chosen.chunk_rows >= 0,
            "cublas_rows is %" PRId64 ", strip_outputs %" PRId64 " and chunk_rows %" PRId64
            "; none may be negative",
            chosen.cublas_rows, chosen.strip_outputs, chosen.chunk_rows);
    gpu *state = context->gpu;
    const kernel_family *wanted = named ? named : of_tile;
    state->family = wanted && suits(wanted, state->traits) ? wanted : state->usual_family;
    state->forced_tile = state->family == of_tile ? tile : -1;
    state->tuning = chosen;
    return NIB_OK;
}
