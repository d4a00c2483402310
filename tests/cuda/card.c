// machine.h on the current CUDA device.
#include "machine.h"
#include "output.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>

// Without one of its own, cuBLAS allocates inside a graph. NVIDIA advises this size for Hopper.
enum { CUBLAS_WORKSPACE_BYTES = 32 << 20 };

struct graph {
    cudaGraphExec_t executable;
};

static cudaStream_t stream;
static cudaEvent_t started, finished;

#define CUDA(call) check_runtime(call, #call)
static void check_runtime(cudaError_t error, const char *call) {
    if (error != cudaSuccess) DIE(EXIT_TROUBLE, "%s: %s", call, cudaGetErrorString(error));
}

#define CUBLAS(call) check_cublas(call, #call)
static void check_cublas(cublasStatus_t status, const char *call) {
    if (status != CUBLAS_STATUS_SUCCESS)
        DIE(EXIT_TROUBLE, "%s: %s", call, cublasGetStatusString(status));
}

struct machine open_machine(void) {
    static struct cudaDeviceProp properties;
    int device = 0;
    cudaError_t error = cudaGetDevice(&device);
    if (error != cudaSuccess) DIE(EXIT_TROUBLE, "no GPU to run on: %s", cudaGetErrorString(error));
    CUDA(cudaGetDeviceProperties(&properties, device));
    // Work that strays onto the default stream then races with this one's, and shows.
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaEventCreate(&started));
    CUDA(cudaEventCreate(&finished));
    return (struct machine){properties.name, device, stream, false};
}

void vary_order(unsigned round) { (void)round; }
void vary_card(unsigned round, bool to_hopper) { (void)round, (void)to_hopper; }

int64_t cublas_products(void) { return -1; }

void *device_allocate(size_t bytes) {
    void *memory = NULL;
    CUDA(cudaMalloc(&memory, bytes ? bytes : 1));
    CUDA(cudaMemsetAsync(memory, 0xFF, bytes, stream));
    return memory;
}

void device_release(void *memory) { CUDA(cudaFree(memory)); }

void queue_copy(void *to, const void *from, size_t bytes) {
    CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
}

static void copy_and_wait(void *to, const void *from, size_t bytes) {
    if (bytes) queue_copy(to, from, bytes);
    CUDA(cudaStreamSynchronize(stream));
}

void copy_to_device(void *device, const void *host, size_t bytes) {
    copy_and_wait(device, host, bytes);
}

void copy_to_host(void *host, const void *device, size_t bytes) {
    copy_and_wait(host, device, bytes);
}

// The first call allocates, so it must come before any capture.
static cublasHandle_t cublas(void) {
    static cublasHandle_t handle;
    if (!handle) {
        CUBLAS(cublasCreate(&handle));
        CUBLAS(cublasSetStream(handle, stream));
        CUBLAS(cublasSetWorkspace(handle, device_allocate(CUBLAS_WORKSPACE_BYTES),
                                  CUBLAS_WORKSPACE_BYTES));
    }
    return handle;
}

void queue_dense_product(const nib_matrix *w, const nib_matrix *x, const nib_matrix *y) {
    // cuBLAS is column-major, so it computes the transpose, w x^T.
    const float one = 1, zero = 0;
    int outputs = (int)w->rows, inputs = (int)w->columns;
    CUBLAS(cublasGemmEx(cublas(), CUBLAS_OP_T, CUBLAS_OP_N, outputs, (int)x->rows, inputs, &one,
                        w->data, CUDA_R_16BF, inputs, x->data, CUDA_R_16BF, inputs, &zero, y->data,
                        CUDA_R_16BF, outputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

void queue_foreign_kernel(void) {
    static float *value;
    if (!value) value = device_allocate(sizeof *value);
    const float factor = -1;
    CUBLAS(cublasSscal(cublas(), 1, &factor, value, 1));
}

void begin_capture(void) { CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)); }

struct graph *end_capture(void) {
    cudaGraph_t captured = NULL;
    struct graph *graph = malloc(sizeof *graph);
    if (!graph) DIE(EXIT_TROUBLE, "out of memory");
    CUDA(cudaStreamEndCapture(stream, &captured));
    CUDA(cudaGraphInstantiateWithFlags(&graph->executable, captured, 0));
    CUDA(cudaGraphDestroy(captured));
    return graph;
}

double replay(const struct graph *graph) {
    float milliseconds = 0;
    CUDA(cudaEventRecord(started, stream));
    CUDA(cudaGraphLaunch(graph->executable, stream));
    CUDA(cudaEventRecord(finished, stream));
    CUDA(cudaEventSynchronize(finished));
    CUDA(cudaEventElapsedTime(&milliseconds, started, finished));
    return 1e-3 * milliseconds;
}

void destroy_graph(struct graph *graph) {
    CUDA(cudaGraphExecDestroy(graph->executable));
    free(graph);
}
