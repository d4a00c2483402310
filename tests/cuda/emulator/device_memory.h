// The emulated device's memory. The host faults on it, as it would on a card's, and ASan guards
// the ends of each allocation.
#ifndef TESTS_CUDA_EMULATOR_DEVICE_MEMORY_H
#define TESTS_CUDA_EMULATOR_DEVICE_MEMORY_H

#include <cstddef>

namespace emulator {

// Host memory for the emulator's own records: zeros that take no room until they are touched.
void *map_pages(size_t bytes) noexcept;

// Aligned to 256 bytes and filled with 0xFF, a NaN in every float type. Null when there is no room.
void *allocate(size_t bytes);
void release(void *memory);

bool is_device_memory(const void *address);

// Device memory can be touched while one of these lives.
struct on_device {
    on_device();
    ~on_device();
};

void require_alignment(const void *address, size_t alignment, const char *instruction);

// Faults unless the bytes are aligned to `alignment` and lie within one allocation.
void require_device_memory(const void *address, size_t bytes, size_t alignment,
                           const char *instruction);

// ---- What one block may see of another's writes ------------------------------------------------

void begin_grid_writes();
void begin_cluster_writes();
void order_cluster_writes();
void record_device_write(const void *address, size_t bytes);
void record_fence();

// Of what its own grid wrote, a READ_ONLY load may read nothing, and an ORDINARY one only its own
// block's, or its cluster's after their barrier. A COHERENT one may read another block's, if each
// has fenced in between.
enum class cache { READ_ONLY, ORDINARY, COHERENT };
void record_device_read(const void *address, size_t bytes, cache through);

} // namespace emulator

#endif
