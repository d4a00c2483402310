#include "ordering.h"

#include <algorithm>
#include <memory_resource>

namespace emulator {
namespace {

struct block {
    uint32_t block_barrier, warp_barriers[MOST_WARPS];
    knowledge threads[MOST_THREADS], at_cluster_barrier;
};

block blocks[MOST_RANKS];
uint32_t the_time, last_cluster_barrier;

int thread_count() { return here.launched->shape.threads; }
knowledge &own_knowledge() { return blocks[here.rank].threads[here.thread]; }

std::shared_ptr<clocks> copy_of(const clocks &original) {
    // ASan's allocator would take longer than the joins. The pool must outlive every static.
    static auto *pool = new std::pmr::unsynchronized_pool_resource({0, 2 * sizeof(clocks)});
    return std::allocate_shared<clocks>(std::pmr::polymorphic_allocator<clocks>(pool), original);
}

void merge(clocks &into, const clocks &from) {
    for (int i = 0, count = thread_count(); i < count; i++)
        into.threads[i] = std::max(into.threads[i], from.threads[i]);
    for (int i = 0; i < MOST_MBARRIERS; i++)
        into.phases[i] = std::max(into.phases[i], from.phases[i]);
    into.earlier_launch |= from.earlier_launch;
}

void learn(knowledge &known, const knowledge &news) {
    // The lanes of a warp ask for the same join, one after another.
    static knowledge last_known, last_news, last_join;
    if (!news || news == known) return;
    if (!known) {
        known = news;
        return;
    }
    if (known != last_known || news != last_news) {
        auto join = copy_of(*known);
        merge(*join, *news);
        last_known = known, last_news = news, last_join = join;
    }
    known = last_join;
}

// Leaves each of the threads knowing `known`, and all that any of them knew.
void share(knowledge *threads, int count, knowledge known = nullptr) {
    for (int i = 0; i < count; i++)
        if (i == 0 || threads[i] != threads[i - 1]) learn(known, threads[i]);
    if (known) std::fill_n(threads, count, known);
}

} // namespace

knowledge snapshot(const clocks &of) { return copy_of(of); }

void begin_ordering() {
    the_time = last_cluster_barrier = 0;
    for (int rank = 0; rank < cluster_size(); rank++) {
        block &own = blocks[rank];
        own.block_barrier = 0;
        std::fill_n(own.warp_barriers, MOST_WARPS, 0);
        std::fill_n(own.threads, thread_count(), nullptr);
        own.at_cluster_barrier = nullptr;
    }
}

uint32_t now() { return the_time; }

void order_warp() {
    int warp = here.thread / WARP;
    blocks[here.rank].warp_barriers[warp] = ++the_time;
    share(blocks[here.rank].threads + warp * WARP, WARP);
}

void order_first_threads(int rank, int threads) {
    clocks passed = {};
    std::fill_n(passed.threads, threads, ++the_time);
    std::fill_n(blocks[rank].warp_barriers, threads / WARP, the_time);
    share(blocks[rank].threads, threads, snapshot(passed));
}

void order_block(int rank) {
    blocks[rank].block_barrier = ++the_time;
    std::fill_n(blocks[rank].warp_barriers, MOST_WARPS, the_time);
    share(blocks[rank].threads, thread_count());
}

void order_cluster() {
    clocks shared = {};
    for (int rank = 0; rank < cluster_size(); rank++) {
        order_block(rank);
        const knowledge &known = blocks[rank].at_cluster_barrier = blocks[rank].threads[0];
        shared.earlier_launch |= known && known->earlier_launch;
    }
    for (int rank = 0; rank < cluster_size(); rank++)
        share(blocks[rank].threads, thread_count(), snapshot(shared));
    last_cluster_barrier = ++the_time;
}

void release(clocks &into) {
    if (own_knowledge()) merge(into, *own_knowledge());
    int warp = here.thread / WARP;
    for (int i = warp * WARP; i < (warp + 1) * WARP; i++)
        into.threads[i] = std::max(into.threads[i], blocks[here.rank].warp_barriers[warp]);
    into.threads[here.thread] = ++the_time;
}

void acquire(const knowledge &released) { learn(own_knowledge(), released); }

bool follows_cluster_barrier(uint32_t time) { return time < last_cluster_barrier; }

bool warp_has_synced(uint32_t time) {
    return time < blocks[here.rank].warp_barriers[here.thread / WARP];
}

bool follows_thread(int rank, int thread, uint32_t time) {
    if (rank != here.rank) return follows_cluster_barrier(time);
    if (time < blocks[rank].block_barrier || thread == here.thread) return true;
    if (thread / WARP == here.thread / WARP && warp_has_synced(time)) return true;
    return own_knowledge() && time < own_knowledge()->threads[thread];
}

bool follows_warp(int rank, int warp, uint32_t time) {
    for (int lane = 0; lane < WARP; lane++)
        if (follows_thread(rank, warp * WARP + lane, time)) return true;
    return false;
}

bool follows_phase(int rank, int mbarrier, uint32_t phase) {
    const knowledge &known = rank == here.rank ? own_knowledge() : blocks[rank].at_cluster_barrier;
    return known && phase < known->phases[mbarrier];
}

bool follows_earlier_launch() { return own_knowledge() && own_knowledge()->earlier_launch; }

} // namespace emulator
