#include "cuda/sm90/kernels.h"

ring_kernel *nib_cuda_sm90_bf16_kernel(int codec, int kernel) {
    return kernel_at<NIB_BF16>(codec * KERNELS + kernel);
}
