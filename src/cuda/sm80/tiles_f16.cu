#include "cuda/sm80/tile.h"

tile_kernel *nib_cuda_f16_kernel(int codec, int tile) {
    return kernel_at<NIB_F16>(codec * TILES + tile);
}
