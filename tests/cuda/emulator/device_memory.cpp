#include "device_memory.h"

#include "overlap.h"
#include "threads.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <vector>

namespace emulator {
namespace {

enum : size_t { CAPACITY = 256 << 20, ALIGNMENT = 256, GAP = 4096 };

char *map_memory() noexcept {
    void *pages = map_pages(CAPACITY);
    mprotect(pages, CAPACITY, PROT_NONE);
    madvise(pages, CAPACITY, MADV_HUGEPAGE); // fewer pages for each launch to unprotect
    __asan_poison_memory_region(pages, CAPACITY);
    return static_cast<char *>(pages);
}

char *const base = map_memory();
std::map<char *, size_t> allocations;

// A block's writes from one fence or cluster barrier to the next.
struct epoch {
    int rank;
    bool is_fenced;
};

struct block {
    uint32_t epoch;
    bool has_fenced;
};

// Epochs are numbered, and every byte knows the one that last wrote it.
uint32_t *const epochs = static_cast<uint32_t *>(map_pages(CAPACITY * sizeof(uint32_t)));
uint32_t grid_epoch = 1, cluster_epoch, barrier_epoch; // the first since each
std::vector<epoch> epochs_of_grid;
block blocks[MOST_RANKS];

uint32_t next_epoch() { return grid_epoch + epochs_of_grid.size(); }

void begin_epoch(int rank) {
    blocks[rank].epoch = next_epoch();
    epochs_of_grid.push_back({rank, false});
}

uint32_t *epochs_at(const void *address) {
    return epochs + (static_cast<const char *>(address) - base);
}

} // namespace

void *map_pages(size_t bytes) noexcept {
    void *pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) abort();
    return pages;
}

on_device::on_device() { mprotect(base, CAPACITY, PROT_READ | PROT_WRITE); }
on_device::~on_device() { mprotect(base, CAPACITY, PROT_NONE); }

void *allocate(size_t bytes) {
    if (bytes > CAPACITY) return nullptr;
    size_t offset = GAP;
    for (auto [taken, taken_bytes] : allocations) {
        if (base + offset + bytes + GAP <= taken) break;
        offset = (taken - base + taken_bytes + GAP + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    }
    if (offset + bytes + GAP > CAPACITY) return nullptr;
    allocations[base + offset] = bytes;
    __asan_unpoison_memory_region(base + offset, bytes);
    on_device access;
    return memset(base + offset, 0xFF, bytes);
}

void release(void *memory) {
    if (!memory) return;
    auto found = allocations.find(static_cast<char *>(memory));
    if (found == allocations.end()) fault("%p is not a device allocation", memory);
    __asan_poison_memory_region(memory, found->second);
    allocations.erase(found);
}

bool is_device_memory(const void *address) {
    return uintptr_t(address) - uintptr_t(base) < CAPACITY;
}

void require_alignment(const void *address, size_t alignment, const char *instruction) {
    if (uintptr_t(address) & (alignment - 1))
        fault("%s of %p, which is not aligned to %zu bytes", instruction, address, alignment);
}

void require_device_memory(const void *address, size_t bytes, size_t alignment,
                           const char *instruction) {
    require_alignment(address, alignment, instruction);
    if (!is_device_memory(address) || __asan_region_is_poisoned(const_cast<void *>(address), bytes))
        fault("%s of %zu bytes at %p, outside every device allocation", instruction, bytes,
              address);
}

void begin_grid_writes() {
    grid_epoch += epochs_of_grid.size();
    epochs_of_grid.clear();
}

void begin_cluster_writes() {
    cluster_epoch = barrier_epoch = next_epoch();
    for (int rank = 0; rank < cluster_size(); rank++) {
        blocks[rank] = {};
        begin_epoch(rank);
    }
}

void order_cluster_writes() {
    barrier_epoch = next_epoch();
    for (int rank = 0; rank < cluster_size(); rank++) begin_epoch(rank);
}

void record_device_write(const void *address, size_t bytes) {
    record_kernel_write(address, bytes);
    std::fill_n(epochs_at(address), bytes, blocks[here.rank].epoch);
}

void record_fence() {
    for (uint32_t index = cluster_epoch; index < next_epoch(); index++) {
        epoch &past = epochs_of_grid[index - grid_epoch];
        past.is_fenced |= past.rank == here.rank || index < barrier_epoch;
    }
    blocks[here.rank].has_fenced = true;
    begin_epoch(here.rank);
}

void record_device_read(const void *address, size_t bytes, cache through) {
    record_kernel_read(address, bytes);
    for (const uint32_t *written = epochs_at(address); bytes--; written++) {
        if (*written < grid_epoch) continue;
        if (through == cache::READ_ONLY)
            fault("a read-only load of %p, which this grid wrote", address);
        const epoch &past = epochs_of_grid[*written - grid_epoch];
        if (*written >= cluster_epoch && (past.rank == here.rank || *written < barrier_epoch))
            continue;
        if (through == cache::ORDINARY)
            fault("an ordinary load of %p, which another block of this grid wrote", address);
        if (!blocks[here.rank].has_fenced || !past.is_fenced)
            fault("%p passes from one block to another without a fence in each", address);
    }
}

} // namespace emulator
