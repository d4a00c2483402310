// The host calls of device.h, over the CUDA runtime.
#include "cuda/common/device.h"

#include <cuda_runtime_api.h>

static const char *problem_of(cudaError_t error) {
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

const char *nib_device_describe(int device, device_traits *traits) {
    cudaDeviceProp properties = {};
    cudaError_t error = cudaGetDeviceProperties(&properties, device);
    *traits = {10 * properties.major + properties.minor, properties.multiProcessorCount,
               (int)properties.sharedMemPerBlockOptin};
    return problem_of(error);
}

const char *nib_device_select(int device, int *previous) {
    cudaError_t error = cudaGetDevice(previous);
    if (error == cudaSuccess && *previous != device) error = cudaSetDevice(device);
    return problem_of(error);
}

void nib_device_swap_capture_mode(int *mode) {
    static_assert(RELAXED_CAPTURE == cudaStreamCaptureModeRelaxed);
    auto swapped = (cudaStreamCaptureMode)*mode;
    (void)cudaThreadExchangeStreamCaptureMode(&swapped);
    *mode = swapped;
}

void *nib_device_allocate(size_t bytes) {
    void *memory = nullptr;
    return cudaMalloc(&memory, bytes) == cudaSuccess ? memory : nullptr;
}

void nib_device_release(void *memory) { (void)cudaFree(memory); }

const char *nib_device_clear(void *memory, size_t bytes, void *stream) {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaStream_t used = (cudaStream_t)stream;
    cudaError_t error = cudaStreamIsCapturing(used, &capture);
    if (error == cudaSuccess && capture != cudaStreamCaptureStatusNone)
        error = cudaStreamCreateWithFlags(&used, cudaStreamNonBlocking);
    if (error == cudaSuccess) error = cudaMemsetAsync(memory, 0, bytes, used);
    if (error == cudaSuccess) error = cudaStreamSynchronize(used);
    if (used != stream) (void)cudaStreamDestroy(used);
    return problem_of(error);
}

const char *nib_device_fill(void *memory, int byte, size_t bytes, void *stream) {
    return problem_of(cudaMemsetAsync(memory, byte, bytes, (cudaStream_t)stream));
}

const char *nib_device_allow_shared(const void *kernel, int bytes) {
    return problem_of(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

const char *nib_device_launch(const void *kernel, void (*)(const void *, const void *),
                              launch_shape shape, const void *parameter, size_t, void *stream) {
    cudaLaunchAttribute attributes[2] = {};
    unsigned count = 0;
    if (shape.early) {
        attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[count++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (shape.clustered) {
        attributes[count].id = cudaLaunchAttributeClusterDimension;
        attributes[count++].val.clusterDim = {shape.grid.x, 1, 1};
    }
    cudaLaunchConfig_t config = {dim3(shape.grid.x, shape.grid.y, shape.grid.z),
                                 dim3(shape.threads),
                                 (size_t)shape.shared_bytes,
                                 (cudaStream_t)stream,
                                 attributes,
                                 count};
    void *parameters[] = {(void *)parameter};
    return problem_of(cudaLaunchKernelExC(&config, kernel, parameters));
}
