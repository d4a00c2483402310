// What a thread can count on having happened, whichever order the emulator ran things in: vector
// clocks, with a short cut for the barriers of a warp, a block and a cluster.
#ifndef TESTS_CUDA_EMULATOR_ORDERING_H
#define TESTS_CUDA_EMULATOR_ORDERING_H

#include "threads.h"

#include <memory>

namespace emulator {

enum { MOST_MBARRIERS = 128 };

// What is known of one block.
struct clocks {
    uint32_t threads[MOST_THREADS];  // each one's accesses before this time
    uint32_t phases[MOST_MBARRIERS]; // how many of each mbarrier's are complete
    bool earlier_launch;             // that it is complete
};

// Threads that know the same share one. Null knows nothing.
using knowledge = std::shared_ptr<const clocks>;
knowledge snapshot(const clocks &of);

void begin_ordering();
uint32_t now();

// What came before a barrier is ordered before what follows it.
void order_warp();
void order_first_threads(int rank, int threads);
void order_block(int rank);
void order_cluster();

// ---- For the thread that is running ------------------------------------------------------------

void release(clocks &into);
void acquire(const knowledge &released);

// Whether it comes after what another thread did at `time`, or a whole warp did as one.
bool follows_thread(int rank, int thread, uint32_t time);
bool follows_warp(int rank, int warp, uint32_t time);

bool follows_cluster_barrier(uint32_t time);
bool follows_phase(int rank, int mbarrier, uint32_t phase);
bool follows_earlier_launch();

// Whether its warp's barrier, or a wider one, has come since `time`.
bool warp_has_synced(uint32_t time);

} // namespace emulator

#endif
