// Stacks that take turns. swapcontext would make a system call at every turn.
#ifndef TESTS_CUDA_EMULATOR_FIBER_H
#define TESTS_CUDA_EMULATOR_FIBER_H

#include <cstddef>

namespace emulator {

constexpr size_t STACK_BYTES = 256 << 10;

struct fiber {
    void *registers[5];
    const void *stack; // null until it is known
    size_t stack_bytes;
    void (*entry)(); // until it has begun; never returns
};

fiber new_fiber(void (*entry)());

// Returns when another fiber switches back to `from`.
void switch_fiber(fiber &from, fiber &to);

} // namespace emulator

#endif
