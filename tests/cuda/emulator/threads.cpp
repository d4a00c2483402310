#include "threads.h"

#include "device_memory.h"
#include "fiber.h"
#include "shared_memory.h"

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <sanitizer/common_interface_defs.h>
#include <vector>

namespace emulator {
namespace {

const uint32_t EVERY_LANE = ~0U;

// Each lane is in at most one of the masks, and in none once it has returned.
struct warp {
    uint32_t ready, converging, at_barrier;
    const collective *instruction;
    void *operands[WARP];
};

order the_order;
// A failure must repeat, so the seed is fixed.
std::minstd_rand chance; // NOLINT(bugprone-random-generator-seed,bugprone-throwing-static-*)

const grid *the_grid;
dimensions block;
int running;
warp warps[MOST_WARPS];
uint32_t ready_warps;
bool any_vote, last_outcome;
fiber host, fibers[MOST_THREADS];

int warp_count() { return the_grid->shape.threads / WARP; }

int pick(uint32_t mask) {
    if (the_order == order::DESCENDING) return WARP - 1 - __builtin_clz(mask);
    uint32_t later = the_order == order::SHUFFLED ? mask & EVERY_LANE << chance() % WARP : 0;
    return __builtin_ctz(later ? later : mask);
}

// Called when no thread can run. Leaves none ready if all have returned.
void open_barrier() {
    for (int index = 0; index < warp_count(); index++) {
        warp &waiting = warps[index];
        if (waiting.converging)
            fault("only lanes %#010x of warp %d reach a %s", waiting.converging, index,
                  waiting.instruction->name);
        if (!waiting.at_barrier) continue;
        if (waiting.at_barrier != EVERY_LANE)
            fault("only lanes %#010x of warp %d reach a barrier", waiting.at_barrier, index);
        waiting.ready = waiting.at_barrier;
        waiting.at_barrier = 0;
        ready_warps |= 1U << index;
    }
    last_outcome = any_vote;
    any_vote = false;
    order_block_accesses();
}

fiber &next_fiber() {
    if (!ready_warps) open_barrier();
    if (!ready_warps) return host;
    int index = running / WARP;
    if (!warps[index].ready) index = pick(ready_warps);
    int lane = pick(warps[index].ready);
    warps[index].ready &= ~(1U << lane);
    if (!warps[index].ready) ready_warps &= ~(1U << index);
    running = index * WARP + lane;
    return fibers[running];
}

void give_way() {
    fiber &self = fibers[running];
    switch_fiber(self, next_fiber());
}

// A fiber serves the thread of its index in one block after another.
void serve() {
    for (;;) {
        the_grid->call(the_grid->kernel, the_grid->parameter);
        give_way();
    }
}

void run_block(uint32_t index) {
    const dimensions &blocks = the_grid->shape.grid;
    block = {index % blocks.x, index / blocks.x % blocks.y, index / blocks.x / blocks.y};
    for (int i = 0; i < warp_count(); i++) {
        warps[i].ready = EVERY_LANE;
        ready_warps |= 1U << i;
    }
    begin_shared_memory(the_grid->shape.shared_bytes);
    begin_block_writes();
    running = pick(ready_warps) * WARP;
    switch_fiber(host, next_fiber());
}

} // namespace

void set_order(order chosen) { the_order = chosen; }

void run_grid(const grid &launched) {
    const dimensions &size = launched.shape.grid;
    std::vector<uint32_t> blocks(size_t(size.x) * size.y * size.z);
    std::iota(blocks.begin(), blocks.end(), 0);
    if (the_order == order::DESCENDING) std::reverse(blocks.begin(), blocks.end());
    if (the_order == order::SHUFFLED) std::shuffle(blocks.begin(), blocks.end(), chance);
    for (int i = 0; i < launched.shape.threads; i++)
        if (!fibers[i].stack) fibers[i] = new_fiber(serve);

    on_device access;
    the_grid = &launched;
    begin_grid_writes();
    for (uint32_t index : blocks) run_block(index);
    the_grid = nullptr;
}

void fault(const char *format, ...) {
    (void)fflush(stdout);
    (void)fputs("emulator: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    (void)vfprintf(stderr, format, arguments);
    va_end(arguments);
    if (the_grid)
        (void)fprintf(stderr, "\n  in thread %d of block (%u, %u, %u)", running, block.x, block.y,
                      block.z);
    (void)fputc('\n', stderr);
    __sanitizer_print_stack_trace();
    abort();
}

const grid *current_grid() { return the_grid; }
dimensions current_block() { return block; }
int current_thread() { return running; }

bool is_own_stack(const void *address) {
    return uintptr_t(address) - uintptr_t(fibers[running].stack) < fibers[running].stack_bytes;
}

bool barrier(bool vote) {
    any_vote |= vote;
    warps[running / WARP].at_barrier |= 1U << running % WARP;
    give_way();
    return last_outcome;
}

void converge(const collective &instruction, void *operands) {
    warp &own = warps[running / WARP];
    if (own.converging && own.instruction != &instruction)
        fault("the lanes of a warp diverge, to a %s and a %s", own.instruction->name,
              instruction.name);
    own.instruction = &instruction;
    own.operands[running % WARP] = operands;
    own.converging |= 1U << running % WARP;
    if (own.converging == EVERY_LANE) {
        instruction.execute(own.operands);
        own.converging = 0;
        own.ready = EVERY_LANE;
        ready_warps |= 1U << running / WARP;
    }
    give_way();
}

} // namespace emulator
