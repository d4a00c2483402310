// Has the threads prepare the rows of a row block.
#ifndef NIB_CPU_MATMUL_PREPARE_H
#define NIB_CPU_MATMUL_PREPARE_H

#include "cpu/matmul/plan.h"

enum { THREADS_TO_A_TILE = 4 }; // with as many, they share each tile, or else each row

// Products that multiply the rows which the first one prepares.
struct group {
    struct run runs[MOST_SHARED];
    int count;
    int64_t panels; // of them all
};

void nib_cpu_prepare_rows(const nib_context *context, const struct group *group);

#endif
