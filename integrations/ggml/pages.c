#include "pages.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

void *map_pages(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    (void)madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void unmap_pages(void *memory, size_t bytes) { (void)munmap(memory, bytes); }

// Only a shared mapping keeps its contents when its pages are dropped.
static bool is_shared(uintptr_t begin, uintptr_t end) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return false;
    char *line = NULL, *next = NULL;
    size_t room = 0;
    bool shared = false;
    while (getline(&line, &room, maps) > 0) { // as in "7f00-7f80 r--s ..."
        uintptr_t first = strtoull(line, &next, 16), last = strtoull(next + 1, &next, 16);
        if (last <= begin) continue;
        shared = first <= begin && last >= end && next[4] == 's';
        break;
    }
    free(line);
    (void)fclose(maps);
    return shared;
}

void drop_file_pages(const void *data, size_t bytes) {
    enum { LEAST_BYTES = 128 << 10 }; // that are worth reading the list of mappings
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skipped = -(uintptr_t)data % page;
    if (bytes >= LEAST_BYTES && is_shared((uintptr_t)data, (uintptr_t)data + bytes))
        (void)madvise((char *)data + skipped, (bytes - skipped) / page * page, MADV_DONTNEED);
}
