#include "mbarriers.h"

#include "device_memory.h"
#include "ordering.h"
#include "shared_memory.h"

#include <cstdio>

namespace emulator {
namespace {

enum { MOST_COUNT = (1 << 20) - 1 }; // of arrivals, and of bytes

// The word in shared memory holds only an index to one of these.
struct mbarrier {
    ptrdiff_t offset;
    int index, arrivals, missing_arrivals, missing_bytes;
    uint32_t phase;                      // the open one
    uint32_t copied_phases, seen_phases; // through the latest that had a copy, and a waiter
    clocks released;
    knowledge completed;
    sleepers waiters;
};

struct block {
    mbarrier mbarriers[MOST_MBARRIERS];
    int count;
};

block blocks[MOST_RANKS];

mbarrier &use(const barrier *shared) {
    require_alignment(shared, sizeof *shared, "mbarrier");
    record_shared_access(shared, sizeof *shared, access::MBARRIER_USE);
    return blocks[here.rank].mbarriers[shared->state];
}

[[noreturn]] void report_byte_count(const mbarrier &own) {
    fault("wrong byte count: the mbarrier at byte %td expects %+d more than its copies bring",
          own.offset, own.missing_bytes);
}

void advance(mbarrier &own) {
    if (own.missing_arrivals || own.missing_bytes > 0) return;
    if (own.missing_bytes) report_byte_count(own);
    own.missing_arrivals = own.arrivals;
    own.released.phases[own.index] = ++own.phase;
    own.completed = snapshot(own.released);
    wake(own.waiters, here.rank);
}

} // namespace

// The copy is over at once. Whoever counts on that without the wait is told so.
void deliver_box(const void *shared, int bytes, barrier *done) {
    mbarrier &own = use(done);
    record_box_write(shared, bytes, own.index, own.phase);
    own.copied_phases = own.phase + 1;
    own.missing_bytes -= bytes;
    release(own.released);
    advance(own);
}

void end_mbarriers() {
    block &own = blocks[here.rank];
    for (; own.count; own.count--) {
        const mbarrier &ended = own.mbarriers[own.count - 1];
        if (ended.missing_bytes) report_byte_count(ended);
        if (ended.seen_phases < ended.copied_phases)
            fault("a block exits before the wait for a tensor copy, on the mbarrier at byte %td",
                  ended.offset);
    }
}

void print_awaited_phases(int rank) {
    for (const mbarrier &own : std::span(blocks[rank].mbarriers, blocks[rank].count))
        if (own.waiters.count)
            (void)fprintf(stderr,
                          "  %d wait for phase %u of the mbarrier at byte %td, which lacks %d "
                          "arrivals and %d bytes\n",
                          own.waiters.count, own.phase, own.offset, own.missing_arrivals,
                          own.missing_bytes);
}

} // namespace emulator

using namespace emulator;

void start_barrier(barrier *shared, int arrivals) {
    require_hopper("mbarrier.init");
    require_alignment(shared, sizeof *shared, "mbarrier");
    if (arrivals < 1 || arrivals > MOST_COUNT) fault("an mbarrier for %d arrivals", arrivals);
    record_shared_access(shared, sizeof *shared, access::MBARRIER_START);
    block &own = blocks[here.rank];
    if (own.count == MOST_MBARRIERS) fault("the emulator has only %d mbarriers", own.count);
    own.mbarriers[own.count] = {reinterpret_cast<uint8_t *>(shared) - shared_memory_base(),
                                own.count, arrivals, arrivals};
    shared->state = own.count++;
}

void arrive(barrier *shared) { arrive_expecting(shared, 0); }

void arrive_expecting(barrier *shared, int bytes) {
    mbarrier &own = use(shared);
    if (bytes < 0 || bytes > MOST_COUNT - own.missing_bytes)
        fault("an mbarrier cannot expect %d bytes", bytes);
    if (!own.missing_arrivals) report_byte_count(own);
    own.missing_bytes += bytes;
    own.missing_arrivals--;
    release(own.released);
    advance(own);
}

void wait_for_phase(barrier *shared, int parity) {
    if (parity != 0 && parity != 1) fault("a wait for a phase of parity %d", parity);
    mbarrier &own = use(shared);
    while (int(own.phase % 2) == parity) sleep_among(own.waiters);
    own.seen_phases = own.phase;
    acquire(own.completed);
}
