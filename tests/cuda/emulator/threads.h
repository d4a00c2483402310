// Runs a grid on the host: one block at a time, with a fiber for each of its threads.
#ifndef TESTS_CUDA_EMULATOR_THREADS_H
#define TESTS_CUDA_EMULATOR_THREADS_H

#include "cuda/common/device.h"

namespace emulator {

enum { MOST_THREADS = 1024, MOST_WARPS = MOST_THREADS / WARP };

// Which block, warp and lane goes first. A warp runs until it needs another, so that it gets as
// far ahead of the rest as a card could ever let it.
enum class order { ASCENDING, DESCENDING, SHUFFLED };
void set_order(order chosen);

struct grid {
    launch_shape shape;
    void (*call)(const void *kernel, const void *parameter);
    const void *kernel, *parameter;
    size_t parameter_bytes;
};

void run_grid(const grid &launched);

// Says what a card would have refused or got wrong, and where, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

// ---- For the thread that is running ------------------------------------------------------------

const grid *current_grid(); // null outside a kernel
dimensions current_block();
int current_thread();
bool is_own_stack(const void *address);

// Gives whether any thread voted yes.
bool barrier(bool vote);

// An instruction that all the lanes of a warp execute as one.
struct collective {
    const char *name;
    void (*execute)(void *const operands[WARP]);
};

// Waits for every lane to bring its operands to the same instruction, which then executes once.
void converge(const collective &instruction, void *operands);

} // namespace emulator

#endif
