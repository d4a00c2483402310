// Instantiates every kernel of one dtype.
#ifndef NIB_CUDA_SM90_KERNELS_H
#define NIB_CUDA_SM90_KERNELS_H

#include "cuda/sm90/few_rows.h"
#include "cuda/sm90/tile.h"

// The one at codec * KERNELS + kernel.
template <nib_dtype DTYPE, int INDEX = 0> static ring_kernel *kernel_at(int index) {
    if constexpr (INDEX < CODECS * KERNELS) {
        if constexpr (!is_compiled(INDEX / KERNELS)) {
        } else if constexpr (has_few_rows(INDEX % KERNELS)) {
            if (index == INDEX) return multiply_few_rows<INDEX / KERNELS, DTYPE, INDEX % KERNELS>;
        } else {
            if (index == INDEX) return multiply_tile<INDEX / KERNELS, DTYPE, INDEX % KERNELS>;
        }
        return kernel_at<DTYPE, INDEX + 1>(index);
    }
    return nullptr;
}

#endif
