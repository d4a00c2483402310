// Times 8 threads on 2 CPUs against 2 threads, in turn, and prints the median ratio.
#include "support/harness.h"
#include "support/workload.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { FEW_THREADS = 2, MANY_THREADS = 8, ROUNDS = 9 };

static const double ROUND_SECONDS = 0.02;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double seconds_each(const struct product *product, int threads) {
    OK(nib_set_threads(context, threads));
    OK(run_product(context, product)); // resizes the team
    double start = now(), calls = 0;
    for (; now() < start + ROUND_SECONDS; calls++) OK(run_product(context, product));
    return (now() - start) / calls;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double values[ROUNDS]) {
    qsort(values, ROUNDS, sizeof *values, by_value);
    return values[ROUNDS / 2];
}

static void compare(enum operation operation, struct shape shape) {
    struct product product = new_product(operation, (struct variant){"mxfp4"}, shape, NIB_F32);
    double few[ROUNDS], ratios[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        few[round] = seconds_each(&product, FEW_THREADS);
        ratios[round] = seconds_each(&product, MANY_THREADS) / few[round];
    }
    printf("%-7s %4ld x %4ld, %3ld rows: %8.1f us on %d threads, %.2fx on %d\n",
           OPERATION_NAMES[operation], shape.outputs, shape.inputs, shape.tokens, 1e6 * median(few),
           FEW_THREADS, median(ratios), MANY_THREADS);
    release_all();
}

int main(void) {
    static const struct shape DENSE[] = {{1, 64, 64},     {1, 576, 576},    {1, 1536, 576},
                                         {16, 576, 576},  {128, 576, 576},  {1, 2048, 2048},
                                         {1, 4096, 4096}, {16, 4096, 4096}, {512, 4096, 4096}};
    static const struct shape ROUTED[] = {{1, 512, 1024, 8, 2}, {64, 512, 1024, 8, 2}};
    begin_test(NULL);
    for (size_t i = 0; i < COUNT(DENSE); i++) compare(MATMUL, DENSE[i]);
    for (size_t i = 0; i < COUNT(ROUTED); i++) compare(MOE, ROUTED[i]);
    return end_test(NULL);
}
