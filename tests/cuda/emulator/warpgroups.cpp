#include "warpgroups.h"

#include "device_memory.h"
#include "fiber.h"
#include "shared_memory.h"
#include "swizzle.h"
#include "threads.h"
#include "wgmma.h"

#include <algorithm>

namespace emulator {

bool watches_registers;

namespace {

enum { REGISTERS = 1 << 16, FEWEST_REGISTERS = 24, MOST_REGISTERS = 256, REGISTER_STEP = 8 };

// Each word of a stack has a mark: the count of fences when the thread last touched it, or this
// bit and the group of the last product that used it. Neither count ever starts again.
const uint32_t IN_PRODUCT = 1U << 31;

struct thread {
    uint32_t *marks;
    uint32_t fences, groups, finished_groups;
    bool has_fenced;
    int products, registers; // how many are unfinished; what setmaxnreg left it, or 0
    uint64_t trace;          // a hash of what its whole warpgroup must do alike
};

struct warp {
    std::vector<product> products; // unfinished, oldest first
    uint32_t groups;               // committed and waited for, in this block
};

struct block {
    thread threads[MOST_THREADS];
    warp warps[MOST_WARPS];
    bool is_used;
};

block blocks[MOST_RANKS];

enum instruction : uint64_t { SETMAXNREG = 1, FENCE, COMMIT, WAIT, PRODUCT };

thread &take_part(instruction kind, uint64_t operand) {
    require_hopper("a warpgroup's instruction");
    blocks[here.rank].is_used = true;
    thread &own = blocks[here.rank].threads[here.thread];
    own.trace = (own.trace * 1000003 + kind) * 1000003 + operand;
    return own;
}

std::span<uint32_t> marks_of(const thread &own, const void *address, size_t bytes) {
    size_t offset = uintptr_t(address) - here.stack;
    return {own.marks + offset / 4, own.marks + (offset + bytes + 3) / 4};
}

void lend_registers(const thread &own, const void *address, size_t bytes, const char *name) {
    if (uintptr_t(address) - here.stack >= STACK_BYTES) fault("%s is not in registers", name);
    bool is_touched = !own.has_fenced;
    if (own.has_fenced)
        for (uint32_t &mark : marks_of(own, address, bytes)) {
            is_touched |= mark == own.fences;
            mark = IN_PRODUCT | own.groups;
        }
    if (is_touched) fault("no wgmma fence since the thread touched %s", name);
}

// What the compiler gives each thread at most, with one block on a multiprocessor.
int registers_at_launch() {
    return std::min<int>(REGISTERS / here.launched->shape.threads, MOST_REGISTERS) / REGISTER_STEP *
           REGISTER_STEP;
}

void execute_wait(void *const operands[WARP]) {
    thread *lanes = blocks[here.rank].threads + here.thread / WARP * WARP;
    warp &own = blocks[here.rank].warps[here.thread / WARP];
    int pending = *static_cast<int *>(operands[0]);
    own.groups += std::max(int(lanes->groups - lanes->finished_groups) - pending, 0);
    auto rest =
        std::ranges::find_if(own.products, [&](const product &p) { return p.group >= own.groups; });
    for (thread &lane : std::span(lanes, WARP)) {
        if (lane.trace != lanes->trace) fault("the lanes of a warp diverge in their products");
        lane.finished_groups += std::max(int(lane.groups - lane.finished_groups) - pending, 0);
        lane.products -= int(rest - own.products.begin());
    }
    multiply({own.products.begin(), rest}, shared_memory_base());
    own.products.erase(own.products.begin(), rest);
    finish_product_reads(own.groups);
}

} // namespace

void record_register_access(const void *address, size_t bytes) {
    const thread &own = blocks[here.rank].threads[here.thread];
    if (!own.has_fenced) return;
    for (uint32_t &mark : marks_of(own, address, bytes)) {
        if (mark >= (IN_PRODUCT | own.finished_groups))
            fault("a register is touched while a product that uses it is in flight");
        mark = own.fences;
    }
}

void end_warpgroups() {
    block &own = blocks[here.rank];
    if (!own.is_used) return;
    int count = here.launched->shape.threads, surplus = 0;
    for (int i = 0; i < count; i++) {
        const thread &one = own.threads[i];
        int first = i / WARPGROUP * WARPGROUP;
        if (one.trace != (first + WARPGROUP <= count ? own.threads[first].trace : 0))
            fault("only part of warpgroup %d executes a setmaxnreg or wgmma", i / WARPGROUP);
        if (one.products) fault("thread %d exits while a product is in flight", i);
        if (one.registers) surplus += one.registers - registers_at_launch();
    }
    if (surplus > 0) fault("deadlock: setmaxnreg takes %d registers that none gave up", surplus);
    for (thread &one : std::span(own.threads, count))
        one = {one.marks, one.fences, one.groups, one.groups};
    for (warp &one : own.warps) one.groups = 0;
    own.is_used = false;
    watches_registers = std::ranges::any_of(blocks, &block::is_used);
}

} // namespace emulator

using namespace emulator;

void set_registers(int count, bool takes) {
    thread &own = take_part(SETMAXNREG, 2 * count + takes);
    if (count < FEWEST_REGISTERS || count > MOST_REGISTERS || count % REGISTER_STEP ||
        (!takes && count > registers_at_launch()))
        fault("setmaxnreg to %d registers", count);
    own.registers = count;
}

void fence_products() {
    thread &own = take_part(FENCE, 0);
    if (!own.marks) own.marks = static_cast<uint32_t *>(map_pages(STACK_BYTES));
    own.has_fenced = watches_registers = true;
    own.fences++;
}

// The arithmetic is left to the wait, where the lanes meet anyway.
void start_product(int rows, nib_dtype dtype, float *sums, const words4 &a, uint64_t b) {
    thread &own = take_part(PRODUCT, (b * MOST_BOX + rows) * 8 + dtype);
    lend_registers(own, sums, rows / 2 * sizeof *sums, "the sums of a product");
    lend_registers(own, &a, sizeof a, "the A fragment of a product");
    warp &lanes = blocks[here.rank].warps[here.thread / WARP];
    if (own.products == int(lanes.products.size())) {
        uint32_t group = lanes.groups + own.groups - own.finished_groups;
        lanes.products.push_back(plan_product(rows, dtype, b, group));
        uint32_t offsets[MOST_PRODUCT_ROWS];
        for (int row = 0; row < rows; row++)
            offsets[row] = lanes.products.back().chunk_offset(row, 0) & -PRODUCT_ROW_BYTES;
        record_product_reads({offsets, size_t(rows)}, group);
    }
    product &started = lanes.products[own.products++];
    started.a[here.thread % WARP] = a;
    started.sums[here.thread % WARP] = sums;
}

void commit_products() { take_part(COMMIT, 0).groups++; }

void wait_for_products(int pending) {
    static constexpr collective WAIT_GROUP = {"wgmma.wait_group", execute_wait};
    take_part(WAIT, pending);
    converge(WAIT_GROUP, &pending);
}

void pin(float &) {}
void pin(uint32_t &) {}
