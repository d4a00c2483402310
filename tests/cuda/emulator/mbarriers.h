// Barriers in shared memory. mbarriers.cpp also defines their primitives.
#ifndef TESTS_CUDA_EMULATOR_MBARRIERS_H
#define TESTS_CUDA_EMULATOR_MBARRIERS_H

#include "cuda/sm90/device.h"

namespace emulator {

// Records a tensor copy's write, and counts its bytes towards the open phase of `done`.
void deliver_box(const void *shared, int bytes, barrier *done);

// For a block that exits, and one that is deadlocked.
void end_mbarriers();
void print_awaited_phases(int rank);

} // namespace emulator

#endif
