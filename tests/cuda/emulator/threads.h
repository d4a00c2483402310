// Runs a grid on the host: one cluster at a time, with a fiber for each of its threads. A block
// that is launched without a cluster is a cluster of one.
#ifndef TESTS_CUDA_EMULATOR_THREADS_H
#define TESTS_CUDA_EMULATOR_THREADS_H

#include "cuda/common/device.h"

namespace emulator {

enum { MOST_THREADS = 1024, MOST_WARPS = MOST_THREADS / WARP, MOST_RANKS = 8 };

// Which block, warp and lane goes first. A warp runs until it needs another, so that it gets as
// far ahead of the rest as a card could ever let it.
enum class order { ASCENDING, DESCENDING, SHUFFLED };
void set_order(order chosen);

struct grid {
    launch_shape shape;
    void (*call)(const void *kernel, const void *parameter);
    const void *kernel, *parameter;
    size_t parameter_bytes;
    bool is_on_hopper;
};

void run_grid(const grid &launched);

// Says what a card would have refused or got wrong, and where, and aborts.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char *format, ...);

// ---- For the thread that is running ------------------------------------------------------------

// Only the scheduler changes it. It is read at every load and store, which calls would slow.
struct position {
    const grid *launched; // null outside a kernel
    int rank, thread;     // the block's place in its cluster, and the thread's in its block
    uintptr_t stack;
};
extern position here;

dimensions current_block();
int cluster_size();
bool has_exited(int rank);
void require_hopper(const char *instruction);

// The first gives whether any thread voted yes.
bool block_barrier(bool vote);
void named_barrier(int threads);
void cluster_barrier();

// Threads of one block that wait for the same thing.
struct sleepers {
    uint32_t lanes[MOST_WARPS];
    int count;
};
void sleep_among(sleepers &others);
void wake(sleepers &all, int rank);

// An instruction that all the lanes of a warp execute as one.
struct collective {
    const char *name;
    void (*execute)(void *const operands[WARP]);
};

// Waits for every lane to bring its operands to the same instruction, which then executes once.
void converge(const collective &instruction, void *operands);

} // namespace emulator

#endif
