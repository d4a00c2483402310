// Early launches. Kernels run one after another here, but each is held to what it could count on if
// those before it were still running. overlap.cpp also defines the two primitives.
#ifndef TESTS_CUDA_EMULATOR_OVERLAP_H
#define TESTS_CUDA_EMULATOR_OVERLAP_H

#include <cstddef>

namespace emulator {

void begin_kernel(bool is_early);
void end_block_overlap();
void end_kernel();

// For waits, copies, fills and the ends of a graph, which no kernel overlaps.
void finish_kernels();

void record_kernel_read(const void *global, size_t bytes);
void record_kernel_write(const void *global, size_t bytes);

} // namespace emulator

#endif
