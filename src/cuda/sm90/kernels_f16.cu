#include "cuda/sm90/kernels.h"

ring_kernel *nib_cuda_sm90_f16_kernel(int codec, int kernel) {
    return kernel_at<NIB_F16>(codec * KERNELS + kernel);
}
