#include "cuda/sm80/tile.h"

tile_kernel *nib_cuda_bf16_kernel(int codec, int tile) {
    return kernel_at<NIB_BF16>(codec * TILES + tile);
}
