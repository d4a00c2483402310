// Replaces glibc's malloc for the whole process, to count every allocation and to fail chosen ones.
#ifndef TESTS_STRESS_PROCESS_HEAP_H
#define TESTS_STRESS_PROCESS_HEAP_H

#include <stdbool.h>
#include <stdint.h>

enum failure {
    ONCE,
    FOR_GOOD,    // all later allocations fail too
    FALSE_ALARM, // it succeeds, but sets errno, as glibc does when it turns from brk to mmap
};

// Fails the allocation `first`, counted from 1 and from now.
void fail_allocations(int64_t first, enum failure kind);

void stop_failing(void);

// While this is on, the calling thread's allocations succeed, and are not numbered.
void spare_allocations(bool on);

// How many have failed since fail_allocations.
int64_t failed_allocations(void);

// What the process holds.
struct holdings {
    int64_t blocks, descriptors, mapped_files;
};

int64_t live_blocks(void);
struct holdings holdings(void);

#endif
