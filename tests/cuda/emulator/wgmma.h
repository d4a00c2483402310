// The descriptors, layouts and arithmetic of one warp's share of a wgmma.
#ifndef TESTS_CUDA_EMULATOR_WGMMA_H
#define TESTS_CUDA_EMULATOR_WGMMA_H

#include "cuda/sm90/device.h"
#include "swizzle.h"

#include <span>
#include <vector>

namespace emulator {

enum { MOST_PRODUCT_ROWS = 128 };

struct product {
    int rows;
    nib_dtype dtype;
    uint32_t start, stride; // of B in shared memory, and from eight of its rows to the next
    uint32_t group;
    words4 a[WARP];
    float *sums[WARP];

    // A row's 16 inputs are two chunks.
    uint32_t chunk_offset(uint32_t row, uint32_t chunk) const {
        return swizzle(start + row / SWIZZLED_ROWS * stride +
                       row % SWIZZLED_ROWS * SWIZZLED_ROW_BYTES + chunk * CHUNK_BYTES);
    }
};

// Leaves the lanes' operands to be filled in.
product plan_product(int rows, nib_dtype dtype, uint64_t descriptor, uint32_t group);

// Adds each to its sums, in order. It uses the products up.
void multiply(std::span<product> products, const uint8_t *shared);

} // namespace emulator

#endif
