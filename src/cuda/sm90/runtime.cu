// The host call of sm90/device.h. The runtime finds it in the driver, which is not linked.
#include "cuda/sm90/device.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <string.h>

static void *find_encoder() {
    void *found = nullptr;
#if CUDART_VERSION >= 12050
    (void)cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, 0);
#else
    (void)cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, 0);
#endif
    return found;
}

const char *nib_device_map_tensor(const tensor_shape *shape, tensor_map *map) {
    static_assert(sizeof(tensor_map) == sizeof(CUtensorMap));
    static thread_local decltype(cuTensorMapEncodeTiled) *encode;
    if (!encode) {
        // The driver needs a context on this thread, which selecting the device again makes
        // current.
        int device = 0;
        if (cudaGetDevice(&device) == cudaSuccess) (void)cudaSetDevice(device);
        encode = (decltype(encode))find_encoder();
    }
    if (!encode) return "the driver has no cuTensorMapEncodeTiled";
    cuuint64_t sizes[MOST_AXES], strides[MOST_AXES];
    cuuint32_t box[MOST_AXES], ones[MOST_AXES];
    for (int axis = 0; axis < shape->axes; axis++) {
        sizes[axis] = shape->sizes[axis];
        strides[axis] = shape->strides[axis];
        box[axis] = shape->box[axis];
        ones[axis] = 1;
    }
    CUtensorMap encoded;
    CUresult result = encode(
        &encoded,
        shape->element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT64,
        shape->axes, (void *)shape->data, sizes, strides + 1, box, ones,
        CU_TENSOR_MAP_INTERLEAVE_NONE,
        shape->swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
        CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    memcpy(map, &encoded, sizeof encoded);
    return result == CUDA_SUCCESS ? nullptr : "the driver refused a tensor map";
}
