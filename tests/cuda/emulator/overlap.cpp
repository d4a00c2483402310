#include "overlap.h"

#include "ordering.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace emulator {
namespace {

// Bytes of global memory. They are only put in order when a kernel asks, which few do.
class byte_set {
    struct range {
        uintptr_t begin, end;
    };
    std::vector<range> ranges;
    size_t sorted = 0; // so many are in order, and apart

    void append(range next) {
        if (ranges.size() > sorted && next.begin >= ranges.back().begin &&
            next.begin <= ranges.back().end)
            ranges.back().end = std::max(ranges.back().end, next.end);
        else
            ranges.push_back(next);
    }

    void sort() {
        std::ranges::sort(ranges, {}, &range::begin);
        sorted = 0;
        for (range next : std::exchange(ranges, {})) append(next);
        sorted = ranges.size();
    }

  public:
    void add(const void *first, size_t bytes) {
        append({uintptr_t(first), uintptr_t(first) + bytes});
        if (ranges.size() > 2 * sorted + (1 << 20)) sort();
    }

    void take(byte_set &other) {
        if (ranges.empty()) return std::swap(*this, other);
        for (range next : other.ranges) append(next);
        other.clear();
        sort();
    }

    void clear() {
        ranges.clear();
        sorted = 0;
    }

    bool meets(const void *first, size_t bytes) {
        if (sorted < ranges.size()) sort();
        auto next = std::ranges::upper_bound(ranges, uintptr_t(first), {}, &range::end);
        return next != ranges.end() && next->begin < uintptr_t(first) + bytes;
    }
};

struct footprint {
    byte_set reads, writes;
};

struct block {
    bool has_waited, allows_before_wait;
};

footprint latest, unfinished; // of the latest kernel, and of all that may run beside it
block blocks[MOST_RANKS];
bool early, any_waited;
bool holds_next_back; // some block lets the next kernel begin only after its own wait

void forget(footprint &finished) {
    finished.reads.clear();
    finished.writes.clear();
}

bool may_overlap() { return early && !follows_earlier_launch(); }

} // namespace

void begin_kernel(bool is_early) {
    if (!is_early) finish_kernels();
    if (holds_next_back) forget(unfinished);
    unfinished.reads.take(latest.reads);
    unfinished.writes.take(latest.writes);
    early = is_early;
    any_waited = holds_next_back = false;
}

void end_block_overlap() {
    block ended = std::exchange(blocks[here.rank], {});
    any_waited |= ended.has_waited;
    holds_next_back |= ended.has_waited && !ended.allows_before_wait;
}

void end_kernel() {
    if (early && !any_waited) fault("an early kernel ends, and no thread has waited");
}

void finish_kernels() {
    forget(latest);
    forget(unfinished);
}

void record_kernel_read(const void *global, size_t bytes) {
    if (may_overlap() && unfinished.writes.meets(global, bytes))
        fault("%p is read before the wait for an earlier kernel that writes it", global);
    latest.reads.add(global, bytes);
}

void record_kernel_write(const void *global, size_t bytes) {
    if (may_overlap() &&
        (unfinished.writes.meets(global, bytes) || unfinished.reads.meets(global, bytes)))
        fault("%p is written before the wait for an earlier kernel that uses it", global);
    latest.writes.add(global, bytes);
}

} // namespace emulator

using namespace emulator;

// One thread speaks for its block.
void allow_next_launch() { blocks[here.rank].allows_before_wait |= may_overlap(); }

void wait_for_earlier_launch() {
    static const knowledge COMPLETE = snapshot({.earlier_launch = true});
    blocks[here.rank].has_waited = true;
    if (may_overlap()) acquire(COMPLETE);
}
