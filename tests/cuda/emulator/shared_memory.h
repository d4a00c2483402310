// The shared memory of a cluster's blocks. Two threads that touch one byte with no barrier between
// them are a fault, unless both only read it, whichever of them happened to run first.
#ifndef TESTS_CUDA_EMULATOR_SHARED_MEMORY_H
#define TESTS_CUDA_EMULATOR_SHARED_MEMORY_H

#include <cstddef>
#include <cstdint>
#include <span>

namespace emulator {

enum { MOST_SHARED_BYTES = 227 << 10 };

// The first fills it with 0xFF, a NaN in every float type. The second is for a block that exits.
void begin_shared_memory();
void end_shared_memory();

uint8_t *shared_memory_base();
bool is_shared_memory(const void *address);

enum class access : uint8_t {
    READ,
    WARP_READ,    // ldmatrix
    PRODUCT_READ, // wgmma
    MBARRIER_USE,
    WRITE,
    COPY_WRITE, // cp.async
    BOX_WRITE,  // a tensor copy
    MBARRIER_START
};
void record_shared_access(const void *address, size_t bytes, access kind);

// Gives the same place in another block of the cluster.
const void *record_remote_read(const void *address, size_t bytes, int rank);

// Only a thread that has seen this phase complete may touch the bytes.
void record_box_write(const void *address, size_t bytes, int mbarrier, uint32_t phase);

// A warp's products read their rows until it has waited for their group. Groups count from 0.
enum { PRODUCT_ROW_BYTES = 32 };
void record_product_reads(std::span<const uint32_t> row_offsets, uint32_t group);
void finish_product_reads(uint32_t groups);

// cp.async: reads `source_bytes` and pads them with zeros. Nothing may touch the destination until
// the thread has waited for the copy's group.
void start_copy(void *destination, const void *source, size_t bytes, size_t source_bytes);
void close_copy_group();
void finish_copies(int unfinished_groups);

} // namespace emulator

#endif
