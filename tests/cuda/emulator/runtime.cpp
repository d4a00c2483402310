// What device.h declares for the host, and machine.h, on a machine with two imaginary cards.
#include "../machine.h"
#include "device_memory.h"
#include "gemm.h"
#include "overlap.h"
#include "shared_memory.h"
#include "threads.h"

#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <utility>
#include <vector>

using namespace emulator;

struct graph {
    std::vector<std::function<void()>> work;
};

struct cublas {};

namespace {

// The good card is not the current one, so a call that forgets to select it is caught.
enum { OLD_CARD, GOOD_CARD, CARDS };
enum : uint32_t { MOST_GRID_X = INT32_MAX, MOST_GRID_Y_OR_Z = 65535 };

// With few multiprocessors, a persistent block takes several tiles.
constexpr int HOPPER = 90;
constexpr device_traits MODELS[] = {{HOPPER, 132, MOST_SHARED_BYTES}, {80, 2, 163 << 10},
                                    {HOPPER, 2, MOST_SHARED_BYTES},   {86, 7, 99 << 10},
                                    {HOPPER, 7, MOST_SHARED_BYTES},   {89, 24, 99 << 10}};

struct alignas(64) parameter_space {
    char bytes[MOST_PARAMETER_BYTES];
};

device_traits model = MODELS[0];
int selected = OLD_CARD;
char the_stream, broken_stream;
graph *capturing;
int capture_mode;
std::map<const void *, int> allowed_shared_bytes;
int64_t product_count;

void require_selection(const char *call) {
    if (selected != GOOD_CARD) fault("%s while another device is selected", call);
}

void require_no_capture(const char *call) {
    if (capturing) fault("%s while a graph is being captured", call);
}

void queue(std::function<void()> work) {
    if (capturing) return capturing->work.push_back(std::move(work));
    work();
}

void queue_for_library(const char *call, const void *stream, std::function<void()> work) {
    require_selection(call);
    if (stream != &the_stream) fault("%s on the wrong stream", call);
    queue(std::move(work));
}

void check_launch(const void *kernel, const launch_shape &shape, size_t parameter_bytes) {
    const dimensions &size = shape.grid;
    if (!size.x || !size.y || !size.z || size.x > MOST_GRID_X || size.y > MOST_GRID_Y_OR_Z ||
        size.z > MOST_GRID_Y_OR_Z)
        fault("a grid of %u x %u x %u blocks", size.x, size.y, size.z);
    if (shape.threads < WARP || shape.threads > MOST_THREADS || shape.threads % WARP)
        fault("a block of %d threads", shape.threads);
    if ((shape.early || shape.clustered) && model.capability != HOPPER)
        fault("an early or clustered launch on a card that is not a Hopper");
    if (shape.clustered && size.x > MOST_RANKS) fault("a cluster of %u blocks", size.x);
    auto found = allowed_shared_bytes.find(kernel);
    int allowed = found == allowed_shared_bytes.end() ? DEFAULT_SHARED_BYTES : found->second;
    if (shape.shared_bytes < 0 || shape.shared_bytes > allowed)
        fault("%d bytes of shared memory for a kernel that is allowed %d", shape.shared_bytes,
              allowed);
    if (parameter_bytes > MOST_PARAMETER_BYTES) fault("a parameter of %zu bytes", parameter_bytes);
}

void copy(void *to, const void *from, const void *device, size_t bytes) {
    if (selected != OLD_CARD) fault("the library left the thread on another device");
    finish_kernels();
    if (!bytes) return;
    require_device_memory(device, bytes, 1, "a copy");
    on_device access;
    memcpy(to, from, bytes);
}

} // namespace

// ---- For the library ---------------------------------------------------------------------------

const char *nib_device_describe(int device, device_traits *traits) {
    if (device < 0 || device >= CARDS) return "invalid device ordinal";
    *traits = device == OLD_CARD ? device_traits{75, 40, 64 << 10} : model;
    return nullptr;
}

const char *nib_device_select(int device, int *previous) {
    if (device < 0 || device >= CARDS) return "invalid device ordinal";
    *previous = selected;
    selected = device;
    return nullptr;
}

void nib_device_swap_capture_mode(int *mode) { std::swap(*mode, capture_mode); }

void *nib_device_allocate(size_t bytes) {
    require_selection("an allocation");
    if (capture_mode != RELAXED_CAPTURE) require_no_capture("an allocation");
    return allocate(bytes);
}

void nib_device_release(void *memory) { device_release(memory); }

const char *nib_device_clear(void *memory, size_t bytes, void *stream) {
    if (capture_mode != RELAXED_CAPTURE) require_no_capture("a wait");
    finish_kernels();
    graph *paused = std::exchange(capturing, nullptr);
    if (bytes) nib_device_fill(memory, 0, bytes, stream);
    capturing = paused;
    return nullptr;
}

const char *nib_device_fill(void *memory, int byte, size_t bytes, void *stream) {
    queue_for_library("a fill", stream, [=] {
        finish_kernels();
        if (bytes) require_device_memory(memory, bytes, 1, "a fill");
        on_device access;
        memset(memory, byte, bytes);
    });
    return nullptr;
}

const char *nib_device_allow_shared(const void *kernel, int bytes) {
    require_selection("an opt-in");
    if (bytes > model.most_shared_bytes)
        fault("an opt-in to %d bytes of shared memory, of %d", bytes, model.most_shared_bytes);
    allowed_shared_bytes[kernel] = bytes;
    return nullptr;
}

const char *nib_device_launch(const void *kernel, void (*call)(const void *, const void *),
                              launch_shape shape, const void *parameter, size_t bytes,
                              void *stream) {
    check_launch(kernel, shape, bytes);
    if (stream == &broken_stream) return "invalid resource handle";
    parameter_space copied;
    memcpy(&copied, parameter, bytes);
    queue_for_library("a launch", stream, [=] {
        run_grid({shape, call, kernel, &copied, bytes, model.capability == HOPPER});
    });
    return nullptr;
}

cublas *nib_cublas_open(void) {
    require_selection("opening cuBLASLt");
    return new cublas;
}

void nib_cublas_close(cublas *cublas) { delete cublas; }

bool nib_cublas_multiply(cublas *cublas, const gemm *problem, void *stream) {
    if (!cublas) fault("cuBLASLt is not open");
    // The real one may decline any problem, so this one declines some.
    if (problem->rows % 16 == 13) return false;
    product_count++;
    queue_for_library("cuBLASLt", stream, [copied = *problem] { run_gemm(copied); });
    return true;
}

// ---- For the tests -----------------------------------------------------------------------------

machine open_machine(void) {
    return {"the emulator", GOOD_CARD, &the_stream, true, &broken_stream};
}

void vary_order(unsigned round) { set_order(order(round % 3)); }

void vary_card(unsigned round, bool to_hopper) {
    do model = MODELS[round++ % std::size(MODELS)];
    while (to_hopper && model.capability != HOPPER);
    allowed_shared_bytes.clear();
}

int64_t cublas_products(void) { return product_count; }

// Like PyTorch's allocator, it works during a capture.
void *device_allocate(size_t bytes) {
    void *memory = allocate(bytes);
    if (!memory) fault("no room for %zu bytes", bytes);
    return memory;
}

void device_release(void *memory) {
    require_no_capture("a release");
    if (memory) finish_kernels();
    release(memory);
}

void copy_to_device(void *device, const void *host, size_t bytes) {
    require_no_capture("a wait");
    copy(device, host, device, bytes);
}

void copy_to_host(void *host, const void *device, size_t bytes) {
    require_no_capture("a wait");
    copy(host, device, device, bytes);
}

void queue_copy(void *to, const void *from, size_t bytes) {
    queue([=] { copy(to, from, to, bytes); });
}

void queue_dense_product(const nib_matrix *w, const nib_matrix *x, const nib_matrix *y) {
    gemm problem = {NIB_BF16, NIB_BF16, x->rows,    w->rows,    w->columns, x->data, w->data,
                    nullptr,  y->data,  x->columns, w->columns, y->columns, nullptr, 0};
    queue([=] { run_gemm(problem); });
}

void queue_foreign_kernel(void) {}

void begin_capture(void) { capturing = new graph; }
graph *end_capture(void) { return std::exchange(capturing, nullptr); }

double replay(const graph *graph) {
    auto start = std::chrono::steady_clock::now();
    finish_kernels();
    for (const auto &work : graph->work) work();
    finish_kernels();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void destroy_graph(graph *graph) { delete graph; }
