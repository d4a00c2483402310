#include "threads.h"

#include "device_memory.h"
#include "fiber.h"
#include "mbarriers.h"
#include "ordering.h"
#include "overlap.h"
#include "shared_memory.h"
#include "warpgroups.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <sanitizer/common_interface_defs.h>
#include <utility>
#include <vector>

namespace emulator {

position here;

namespace {

const uint32_t EVERY_LANE = ~0U;

// A lane is in one of the masks, or runs, sleeps or has returned.
struct warp {
    uint32_t ready, converging;
    const collective *instruction;
    void *operands[WARP];
};

struct block {
    warp warps[MOST_WARPS];
    uint32_t ready_warps;
    int live_threads, named_threads;
    sleepers at_block_barrier, at_named_barrier, at_cluster_barrier;
    bool any_vote, last_outcome;
    fiber fibers[MOST_THREADS];
};

order the_order;
// A failure must repeat, so the seed is fixed.
std::minstd_rand chance; // NOLINT(bugprone-random-generator-seed,bugprone-throwing-static-*)

dimensions first_block;
block blocks[MOST_RANKS];
uint32_t ready_blocks;
fiber host;

int warp_count() { return here.launched->shape.threads / WARP; }

int pick(uint32_t mask) {
    if (the_order == order::DESCENDING) return WARP - 1 - __builtin_clz(mask);
    uint32_t later = the_order == order::SHUFFLED ? mask & EVERY_LANE << chance() % WARP : 0;
    return __builtin_ctz(later ? later : mask);
}

void make_ready(int rank, int index, uint32_t lanes) {
    blocks[rank].warps[index].ready |= lanes;
    blocks[rank].ready_warps |= 1U << index;
    ready_blocks |= 1U << rank;
}

void wake_whole_warps(sleepers &all, int rank) {
    for (int index = 0; index < warp_count(); index++)
        if (all.lanes[index] && all.lanes[index] != EVERY_LANE)
            fault("only lanes %#010x of warp %d reach a barrier", all.lanes[index], index);
    wake(all, rank);
}

void open_barriers() {
    int live = 0, at_cluster_barrier = 0;
    for (int rank = 0; rank < cluster_size(); rank++) {
        block &own = blocks[rank];
        live += own.live_threads;
        at_cluster_barrier += own.at_cluster_barrier.count;
        if (own.live_threads && own.at_block_barrier.count == own.live_threads) {
            wake_whole_warps(own.at_block_barrier, rank);
            own.last_outcome = std::exchange(own.any_vote, false);
            order_block(rank);
        }
        if (own.named_threads && own.at_named_barrier.count == own.named_threads) {
            wake_whole_warps(own.at_named_barrier, rank);
            order_first_threads(rank, std::exchange(own.named_threads, 0));
        }
    }
    if (!live || at_cluster_barrier < live) return;
    for (int rank = 0; rank < cluster_size(); rank++) wake(blocks[rank].at_cluster_barrier, rank);
    order_cluster();
    order_cluster_writes();
}

void require_no_deadlock() {
    bool is_stuck = false;
    for (int rank = 0; rank < cluster_size(); rank++) {
        const block &own = blocks[rank];
        if (!own.live_threads) continue;
        is_stuck = true;
        (void)fprintf(stderr,
                      "Of the %d threads left in block %d of the cluster, %d are at sync_block, %d "
                      "at sync_first and %d at sync_cluster\n",
                      own.live_threads, rank, own.at_block_barrier.count,
                      own.at_named_barrier.count, own.at_cluster_barrier.count);
        print_awaited_phases(rank);
        for (int index = 0; index < warp_count(); index++)
            if (const warp &waiting = own.warps[index]; waiting.converging)
                (void)fprintf(stderr, "  only lanes %#010x of warp %d reach a %s\n",
                              waiting.converging, index, waiting.instruction->name);
    }
    if (is_stuck) fault("deadlock");
}

fiber &next_fiber() {
    if (!ready_blocks) open_barriers();
    if (!ready_blocks) {
        require_no_deadlock();
        return host;
    }
    int index = here.thread / WARP;
    if (!blocks[here.rank].warps[index].ready) {
        here.rank = pick(ready_blocks);
        index = pick(blocks[here.rank].ready_warps);
    }
    block &own = blocks[here.rank];
    int lane = pick(own.warps[index].ready);
    own.warps[index].ready &= ~(1U << lane);
    if (!own.warps[index].ready) own.ready_warps &= ~(1U << index);
    if (!own.ready_warps) ready_blocks &= ~(1U << here.rank);
    here.thread = index * WARP + lane;
    here.stack = uintptr_t(own.fibers[here.thread].stack);
    return own.fibers[here.thread];
}

void give_way() {
    fiber &self = blocks[here.rank].fibers[here.thread];
    switch_fiber(self, next_fiber());
}

void end_block() {
    end_warpgroups();
    end_mbarriers();
    end_shared_memory();
    end_block_overlap();
}

// A fiber serves the thread of its index in one cluster after another.
void serve() {
    for (;;) {
        here.launched->call(here.launched->kernel, here.launched->parameter);
        if (--blocks[here.rank].live_threads == 0) end_block();
        give_way();
    }
}

void run_cluster(uint32_t first) {
    const launch_shape &shape = here.launched->shape;
    first_block = {first % shape.grid.x, first / shape.grid.x % shape.grid.y,
                   first / shape.grid.x / shape.grid.y};
    for (int rank = 0; rank < cluster_size(); rank++) {
        blocks[rank].live_threads = shape.threads;
        for (int index = 0; index < warp_count(); index++) make_ready(rank, index, EVERY_LANE);
    }
    begin_ordering();
    begin_shared_memory();
    begin_cluster_writes();
    here.rank = pick(ready_blocks);
    here.thread = pick(blocks[here.rank].ready_warps) * WARP;
    switch_fiber(host, next_fiber());
}

} // namespace

void set_order(order chosen) { the_order = chosen; }

void run_grid(const grid &launched) {
    here.launched = &launched;
    const dimensions &size = launched.shape.grid;
    std::vector<uint32_t> clusters(size_t(size.x) * size.y * size.z / cluster_size());
    std::iota(clusters.begin(), clusters.end(), 0);
    if (the_order == order::DESCENDING) std::reverse(clusters.begin(), clusters.end());
    if (the_order == order::SHUFFLED) std::shuffle(clusters.begin(), clusters.end(), chance);
    for (int rank = 0; rank < cluster_size(); rank++)
        for (int i = 0; i < launched.shape.threads; i++)
            if (!blocks[rank].fibers[i].stack) blocks[rank].fibers[i] = new_fiber(serve);

    on_device access;
    begin_grid_writes();
    begin_kernel(launched.shape.early);
    for (uint32_t index : clusters) run_cluster(index * cluster_size());
    here.launched = nullptr;
    end_kernel();
}

void fault(const char *format, ...) {
    (void)fflush(stdout);
    (void)fputs("emulator: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (here.launched)
        (void)fprintf(stderr, "\n  in thread %d of block (%u, %u, %u)", here.thread,
                      current_block().x, first_block.y, first_block.z);
    (void)fputc('\n', stderr);
    __sanitizer_print_stack_trace();
    abort();
}

dimensions current_block() { return {first_block.x + here.rank, first_block.y, first_block.z}; }
int cluster_size() { return here.launched->shape.clustered ? int(here.launched->shape.grid.x) : 1; }
bool has_exited(int rank) { return blocks[rank].live_threads == 0; }

void require_hopper(const char *instruction) {
    if (!here.launched->is_on_hopper) fault("%s on a card that is not a Hopper", instruction);
}

bool block_barrier(bool vote) {
    block &own = blocks[here.rank];
    own.any_vote |= vote;
    sleep_among(own.at_block_barrier);
    return own.last_outcome;
}

void named_barrier(int threads) {
    block &own = blocks[here.rank];
    if (threads % WARP || here.thread >= threads ||
        (own.named_threads && own.named_threads != threads))
        fault("a barrier for the first %d threads, which are not whole warps that agree on it",
              threads);
    own.named_threads = threads;
    sleep_among(own.at_named_barrier);
}

void cluster_barrier() { sleep_among(blocks[here.rank].at_cluster_barrier); }

void sleep_among(sleepers &others) {
    others.lanes[here.thread / WARP] |= 1U << here.thread % WARP;
    others.count++;
    give_way();
}

void wake(sleepers &all, int rank) {
    for (int index = 0; index < warp_count(); index++)
        if (all.lanes[index]) make_ready(rank, index, all.lanes[index]);
    all = {};
}

void converge(const collective &instruction, void *operands) {
    warp &own = blocks[here.rank].warps[here.thread / WARP];
    if (own.converging && own.instruction != &instruction)
        fault("the lanes of a warp diverge, to a %s and a %s", own.instruction->name,
              instruction.name);
    own.instruction = &instruction;
    own.operands[here.thread % WARP] = operands;
    own.converging |= 1U << here.thread % WARP;
    if (own.converging == EVERY_LANE) {
        instruction.execute(own.operands);
        make_ready(here.rank, here.thread / WARP, std::exchange(own.converging, 0));
    }
    give_way();
}

} // namespace emulator
