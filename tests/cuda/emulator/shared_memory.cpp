#include "shared_memory.h"

#include "device_memory.h"
#include "ordering.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

namespace emulator {
namespace {

const uint32_t IN_FLIGHT = ~0U;

// An access. A byte's history is a list of them, from its latest read back to its latest write,
// and bytes that were touched together share the list. Visit 0 stands for no access at all.
struct visit {
    uint32_t time; // for a product its group, and for a box its phase
    int16_t agent; // a thread, but for a box its mbarrier
    uint8_t rank;
    access kind;
    uint32_t previous, write;
};

struct copy {
    void *destination;
    size_t bytes;
    int group;
    uint32_t visit;
    uint8_t data[16];
};

struct copy_queue {
    std::vector<copy> copies; // oldest first
    int open_group;
};

// A kernel that is wrong about its size must still land here, to be told so.
const size_t MARGIN = 1 << 16;
alignas(1024) uint8_t windows[MOST_RANKS][MARGIN + MOST_SHARED_BYTES + MARGIN];

struct block {
    uint32_t histories[MOST_SHARED_BYTES];
    copy_queue queues[MOST_THREADS];
    std::vector<uint32_t> products_finished[MOST_WARPS]; // a time for each group
    std::optional<uint32_t> last_remote_read;
};

block blocks[MOST_RANKS];
std::vector<visit> visits;

bool writes(access kind) { return kind >= access::WRITE; }

const char *name_of(access kind) {
    static constexpr const char *NAMES[] = {
        "read",    "read by ldmatrix",    "read by a product",        "used as an mbarrier",
        "written", "written by cp.async", "written by a tensor copy", "made an mbarrier"};
    return NAMES[int(kind)];
}

[[noreturn]] void report(size_t offset, const visit &mine, const char *problem) {
    fault("byte %zu of shared memory is %s %s", offset, name_of(mine.kind), problem);
}

bool follows(const visit &earlier, const visit &mine, size_t offset) {
    int warp = earlier.agent / WARP;
    switch (earlier.kind) {
    case access::BOX_WRITE:
        if (follows_phase(earlier.rank, earlier.agent, earlier.time)) return true;
        report(offset, mine, "before the wait for the phase of its tensor copy");
    case access::PRODUCT_READ: {
        const auto &finished = blocks[earlier.rank].products_finished[warp];
        if (earlier.time >= finished.size()) report(offset, mine, "while a product reads it");
        return follows_warp(earlier.rank, warp, finished[earlier.time]);
    }
    case access::WARP_READ: return follows_warp(earlier.rank, warp, earlier.time);
    default:
        if (earlier.time == IN_FLIGHT) report(offset, mine, "before the wait for its cp.async");
        // Other lanes than the one that happens to execute it take part in an ldmatrix.
        if (mine.kind == access::WARP_READ && earlier.agent == here.thread)
            return warp_has_synced(earlier.time);
        return follows_thread(earlier.rank, earlier.agent, earlier.time);
    }
}

void require_order(const visit &earlier, const visit &mine, size_t offset) {
    if (follows(earlier, mine, offset)) return;
    fault("race: byte %zu of shared memory is %s with no barrier since it was %s in warp %d, lane "
          "%d, of the cluster's block %d",
          offset, name_of(mine.kind), name_of(earlier.kind), earlier.agent / WARP,
          earlier.agent % WARP, earlier.rank);
}

// Checks `mine` against a history, and gives the history that ends with it.
uint32_t extend(uint32_t history, visit mine, size_t offset) {
    uint32_t index = visits.size(), write = visits[history].write;
    if (write) require_order(visits[write], mine, offset);
    if (mine.kind == access::MBARRIER_USE && visits[write].kind != access::MBARRIER_START)
        report(offset, mine, "but holds none");
    // device.h has no fence.proxy.async, so nothing can order these.
    if ((mine.kind == access::PRODUCT_READ || mine.kind == access::BOX_WRITE) && write &&
        visits[write].kind != access::BOX_WRITE)
        report(offset, mine, "with no proxy fence since an ordinary store");
    if (writes(mine.kind))
        for (uint32_t read = history; read != write; read = visits[read].previous)
            require_order(visits[read], mine, offset);
    mine.previous = history;
    mine.write = writes(mine.kind) ? index : write;
    visits.push_back(mine);
    return index;
}

// One access, which may come in pieces.
struct recorder {
    visit mine;
    int owner = here.rank;
    uint32_t from = ~0U, to = 0;

    void add(size_t first, size_t bytes) {
        size_t size = here.launched->shape.shared_bytes;
        if (first > size || bytes > size - first)
            fault("%zu bytes at offset %td are outside the block's %zu bytes of shared memory",
                  bytes, ptrdiff_t(first), size);
        uint32_t *histories = blocks[owner].histories + first, differences = 0;
        for (size_t i = 0; i < bytes; i++) differences |= histories[i] ^ histories[0];
        if (!differences) return void(std::fill_n(histories, bytes, step(histories[0], first)));
        for (size_t i = 0; i < bytes; i++) histories[i] = step(histories[i], first + i);
    }

    uint32_t step(uint32_t history, size_t offset) {
        if (history != from) to = extend(from = history, mine, offset);
        return to;
    }
};

visit by(int agent, access kind, uint32_t time) {
    return {time, int16_t(agent), uint8_t(here.rank), kind};
}

size_t offset_of(const void *address) {
    return uintptr_t(address) - uintptr_t(shared_memory_base());
}

} // namespace

void begin_shared_memory() {
    const launch_shape &shape = here.launched->shape;
    visits.assign(1, {});
    for (int rank = 0; rank < cluster_size(); rank++) {
        block &own = blocks[rank];
        memset(windows[rank] + MARGIN, 0xFF, shape.shared_bytes);
        std::fill_n(own.histories, shape.shared_bytes, 0);
        for (int i = 0; i < shape.threads; i++) own.queues[i].copies.clear();
        for (auto &times : own.products_finished) times.clear();
        own.last_remote_read.reset();
    }
}

void end_shared_memory() {
    const auto &read = blocks[here.rank].last_remote_read;
    if (read && !follows_cluster_barrier(*read))
        fault("a block exits while another may still read its shared memory");
}

uint8_t *shared_memory_base() { return windows[here.rank] + MARGIN; }

bool is_shared_memory(const void *address) {
    return uintptr_t(address) - uintptr_t(windows) < sizeof windows;
}

void record_shared_access(const void *address, size_t bytes, access kind) {
    recorder{by(here.thread, kind, now())}.add(offset_of(address), bytes);
}

const void *record_remote_read(const void *address, size_t bytes, int rank) {
    if (rank < 0 || rank >= cluster_size())
        fault("a read from block %d of a cluster of %d", rank, cluster_size());
    if (has_exited(rank)) fault("a block exits while another may still read its shared memory");
    if (rank != here.rank) blocks[rank].last_remote_read = now();
    recorder{by(here.thread, access::READ, now()), rank}.add(offset_of(address), bytes);
    return windows[rank] + MARGIN + offset_of(address);
}

void record_box_write(const void *address, size_t bytes, int mbarrier, uint32_t phase) {
    recorder{by(mbarrier, access::BOX_WRITE, phase)}.add(offset_of(address), bytes);
}

void record_product_reads(std::span<const uint32_t> row_offsets, uint32_t group) {
    recorder reads = {by(here.thread, access::PRODUCT_READ, group)};
    for (uint32_t offset : row_offsets) reads.add(offset, PRODUCT_ROW_BYTES);
}

void finish_product_reads(uint32_t groups) {
    blocks[here.rank].products_finished[here.thread / WARP].resize(groups, now());
}

void start_copy(void *destination, const void *source, size_t bytes, size_t source_bytes) {
    if (source_bytes > bytes) fault("cp.async of %zu bytes into %zu", source_bytes, bytes);
    require_alignment(destination, bytes, "cp.async");
    require_alignment(source, bytes, "cp.async");
    record_shared_access(destination, bytes, access::COPY_WRITE);
    // Whatever their pasts, the bytes now share one visit, which finish_copies gives its time.
    uint32_t last = visits.size() - 1;
    std::fill_n(blocks[here.rank].histories + offset_of(destination), bytes, last);
    visits[last].time = IN_FLIGHT;
    copy_queue &queue = blocks[here.rank].queues[here.thread];
    copy started = {destination, bytes, queue.open_group, last, {}};
    if (source_bytes) {
        require_device_memory(source, source_bytes, bytes, "cp.async");
        record_device_read(source, source_bytes, cache::ORDINARY);
        memcpy(started.data, source, source_bytes);
    }
    memset(destination, 0xFF, bytes);
    queue.copies.push_back(started);
}

void close_copy_group() { blocks[here.rank].queues[here.thread].open_group++; }

void finish_copies(int unfinished_groups) {
    copy_queue &queue = blocks[here.rank].queues[here.thread];
    auto next = queue.copies.begin();
    for (; next != queue.copies.end() && next->group < queue.open_group - unfinished_groups;
         ++next) {
        memcpy(next->destination, next->data, next->bytes);
        visits[next->visit].time = now();
    }
    queue.copies.erase(queue.copies.begin(), next);
}

} // namespace emulator
