// cuBLASLt, loaded at run time so that the library does not need it.
#include "cuda/common/device.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <stdlib.h>

// clang-format off
#define EACH_FUNCTION(X)                                                                           \
    X(Create) X(Destroy) X(Matmul) X(MatmulAlgoGetHeuristic) X(MatrixLayoutInit_internal)          \
    X(MatmulDescInit_internal) X(MatmulDescSetAttribute)                                           \
    X(MatmulPreferenceInit_internal) X(MatmulPreferenceSetAttribute)
// clang-format on
#define DECLARE(name) decltype(&cublasLt##name) name;
#define FIND(name)                                                                                 \
    found.name = (decltype(found.name))dlsym(file, "cublasLt" #name);                              \
    if (!found.name) return nullptr;
#define TEXT(number) #number
#define LIBRARY_NAME(major) "libcublasLt.so." TEXT(major)

struct cublas {
    cublasLtHandle_t handle;
    EACH_FUNCTION(DECLARE)
};

// The library is never unloaded, since a captured graph may hold its kernels.
cublas *nib_cublas_open(void) {
    void *file = dlopen(LIBRARY_NAME(CUBLAS_VER_MAJOR), RTLD_NOW | RTLD_LOCAL);
    if (!file) return nullptr;
    cublas found = {};
    EACH_FUNCTION(FIND)
    cublas *opened = (cublas *)malloc(sizeof found);
    if (!opened || found.Create(&found.handle) != CUBLAS_STATUS_SUCCESS) {
        free(opened);
        return nullptr;
    }
    *opened = found;
    return opened;
}

void nib_cublas_close(struct cublas *cublas) {
    (void)cublas->Destroy(cublas->handle);
    free(cublas);
}

static cudaDataType type_of(nib_dtype dtype) {
    return dtype == NIB_F32 ? CUDA_R_32F : dtype == NIB_F16 ? CUDA_R_16F : CUDA_R_16BF;
}

// In these helpers, as in cuBLASLt, zero is success.
static int describe_operation(const struct cublas *cublas, const void *bias,
                              cublasLtMatmulDesc_t operation) {
    auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
        return cublas->MatmulDescSetAttribute(operation, attribute, &value, sizeof value);
    };
    return cublas->MatmulDescInit_internal(operation, sizeof *operation, CUBLAS_COMPUTE_32F,
                                           CUDA_R_32F) ||
           set(CUBLASLT_MATMUL_DESC_TRANSA, int32_t{CUBLAS_OP_T}) ||
           (bias && (set(CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t{CUBLASLT_EPILOGUE_BIAS}) ||
                     set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)));
}

// A split of K must be reduced in f32 through the workspace. The heuristic would assume operands
// aligned to 256 bytes.
static int describe_preference(const struct cublas *cublas, uint64_t workspace_bytes,
                               cublasLtMatmulPreference_t preference) {
    auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        return cublas->MatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value);
    };
    uint32_t alignment = 16, schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    return cublas->MatmulPreferenceInit_internal(preference, sizeof *preference) ||
           set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes) ||
           set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes) ||
           set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment) ||
           set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment) ||
           set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment) ||
           set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment);
}

// cuBLASLt is column-major, so it sees each matrix transposed and computes y^T = w x^T.
bool nib_cublas_multiply(struct cublas *cublas, const gemm *problem, void *stream) {
    auto describe = [&](cublasLtMatrixLayout_t layout, nib_dtype dtype, int64_t rows,
                        int64_t columns, int64_t stride) {
        return cublas->MatrixLayoutInit_internal(layout, sizeof *layout, type_of(dtype), columns,
                                                 rows, stride);
    };
    cublasLtMatmulDescOpaque_t operation = {};
    cublasLtMatmulPreferenceOpaque_t preference = {};
    cublasLtMatrixLayoutOpaque_t w = {}, x = {}, y = {};
    cublasLtMatmulHeuristicResult_t choice = {};
    int choices = 0;
    if (describe_operation(cublas, problem->bias, &operation) ||
        describe_preference(cublas, problem->workspace_bytes, &preference) ||
        describe(&w, problem->dtype, problem->outputs, problem->inputs, problem->w_stride) ||
        describe(&x, problem->dtype, problem->rows, problem->inputs, problem->x_stride) ||
        describe(&y, problem->y_dtype, problem->rows, problem->outputs, problem->y_stride) ||
        cublas->MatmulAlgoGetHeuristic(cublas->handle, &operation, &w, &x, &y, &y, &preference, 1,
                                       &choice, &choices) ||
        choices == 0)
        return false;
    const float alpha = 1, beta = 0;
    return cublas->Matmul(cublas->handle, &operation, &alpha, problem->w, &w, problem->x, &x, &beta,
                          problem->y, &y, problem->y, &y, &choice.algo, problem->workspace,
                          problem->workspace_bytes, (cudaStream_t)stream) == CUBLAS_STATUS_SUCCESS;
}
