// Parallel-fors such as a caller might supply. Each takes a `struct pool`, or NULL.
#ifndef TESTS_POOLS_H
#define TESTS_POOLS_H

#include <nibblas/nibblas.h>

struct pool {
    int calls, most_tasks;
};

nib_parallel_for in_order, in_reverse;

// New threads inherit the caller's floating-point mode.
nib_parallel_for on_new_threads;

#endif
