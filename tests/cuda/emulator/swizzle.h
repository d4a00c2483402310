// The 128-byte swizzle, which tensor copies write and products read.
#ifndef TESTS_CUDA_EMULATOR_SWIZZLE_H
#define TESTS_CUDA_EMULATOR_SWIZZLE_H

#include <cstdint>

namespace emulator {

enum : uint32_t { CHUNK_BYTES = 16, SWIZZLED_ROW_BYTES = 128, SWIZZLED_ROWS = 8 };

// A chunk's place in its row is XORed with the row's place among eight.
inline uint32_t swizzle(uint32_t offset) {
    return offset ^ offset / SWIZZLED_ROW_BYTES % SWIZZLED_ROWS * CHUNK_BYTES;
}

} // namespace emulator

#endif
