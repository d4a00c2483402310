#include "usage.h"

#include <stdatomic.h>
#include <time.h>

static struct {
    const char *name;
    _Atomic int64_t calls, nanoseconds;
} totals[STEPS] = {
    [STEP_PRODUCT].name = "product",
    [STEP_SHARED_PRODUCTS].name = "shared products",
    [STEP_EXPERT_PRODUCT].name = "expert product",
    [STEP_DENSE_LAYER].name = "dense layer",
    [STEP_EXPERT_LAYER].name = "expert layer",
    [STEP_ATTENTION].name = "attention",
    [STEP_NORM].name = "norm",
    [STEP_LOOKUP].name = "lookup",
    [STEP_DELEGATED].name = "delegated",
};

int64_t nanoseconds_now(void) {
    struct timespec now;
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

void count_step(enum step step, int64_t began) {
    totals[step].calls++;
    totals[step].nanoseconds += nanoseconds_now() - began;
}

const char *ggml_nibblas_usage(int step, int64_t *calls, int64_t *nanoseconds) {
    if (step < 0 || step >= STEPS) return NULL;
    *calls = totals[step].calls;
    *nanoseconds = totals[step].nanoseconds;
    return totals[step].name;
}
