// The registers of a warpgroup's threads, which are their stacks here. warpgroups.cpp also defines
// the primitives for wgmma and setmaxnreg.
#ifndef TESTS_CUDA_EMULATOR_WARPGROUPS_H
#define TESTS_CUDA_EMULATOR_WARPGROUPS_H

#include <cstddef>

namespace emulator {

// Few kernels have products, and a call at every access would slow the rest by a tenth.
extern bool watches_registers;
void record_register_access(const void *address, size_t bytes);

// For a block that exits.
void end_warpgroups();

} // namespace emulator

#endif
