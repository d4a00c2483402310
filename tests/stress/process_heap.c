#include "process_heap.h"

#include <dirent.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)
void *__libc_malloc(size_t bytes);
void *__libc_calloc(size_t count, size_t bytes);
void *__libc_realloc(void *memory, size_t bytes);
void *__libc_memalign(size_t alignment, size_t bytes);
void __libc_free(void *memory);

static _Atomic int64_t calls, failures, live, first_failure = INT64_MAX;
static enum failure failure;
static _Thread_local bool is_sparing;

static bool fails(void) {
    if (is_sparing) return false;
    int64_t call = ++calls;
    if (call < first_failure || (call > first_failure && failure != FOR_GOOD)) return false;
    failures++;
    errno = ENOMEM;
    return failure != FALSE_ALARM;
}

static void *counted(void *memory) {
    live += memory != NULL;
    return memory;
}

void *malloc(size_t bytes) { return fails() ? NULL : counted(__libc_malloc(bytes)); }

void *calloc(size_t count, size_t bytes) {
    return fails() ? NULL : counted(__libc_calloc(count, bytes));
}

void *realloc(void *memory, size_t bytes) {
    if (!memory) return malloc(bytes);
    live -= bytes == 0;
    return bytes && fails() ? NULL : __libc_realloc(memory, bytes);
}

void *memalign(size_t alignment, size_t bytes) {
    return fails() ? NULL : counted(__libc_memalign(alignment, bytes));
}

void *aligned_alloc(size_t alignment, size_t bytes) { return memalign(alignment, bytes); }

int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    void *made = memalign(alignment, bytes);
    if (made) *memory = made;
    return made ? 0 : ENOMEM;
}

void free(void *memory) {
    live -= memory != NULL;
    __libc_free(memory);
}
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name)

#pragma GCC visibility pop

void fail_allocations(int64_t first, enum failure kind) {
    calls = failures = 0;
    first_failure = first;
    failure = kind;
}

void stop_failing(void) { first_failure = INT64_MAX; }

void spare_allocations(bool on) { is_sparing = on; }

int64_t failed_allocations(void) { return failures; }

int64_t live_blocks(void) { return live; }

struct holdings holdings(void) {
    struct holdings held = {.blocks = live};
    DIR *descriptors = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "r");
    if (!descriptors || !maps) abort();
    while (readdir(descriptors)) held.descriptors++;
    char line[4096];
    while (fgets(line, sizeof line, maps)) held.mapped_files += strchr(line, '/') != NULL;
    closedir(descriptors);
    (void)fclose(maps);
    return held;
}
