// A product of a real size on the device, which is quick to set up and to check. The host draws,
// quantizes and judges only a small sample, and the device repeats its rows and its experts.
#ifndef BENCH_GPU_WORKLOAD_H
#define BENCH_GPU_WORKLOAD_H

#include "device_problem.h"
#include "reference.h"
#include "timing.h"
#include "trial.h"

// Whole blocks in every format, and no power of two, so that a misplaced tile still shows.
enum { SAMPLED_OUTPUTS = 384 };

struct workload {
    struct scenario scenario, sampled; // with the most rows that will be timed
    struct trial sample;
    struct expected expected;
    nib_routing routing; // of every token, on the host
    struct problem device;
    nib_matrix y;
    struct packed packed[MOST_COPIES];
    nib_matrix dense[MOST_COPIES]; // for cuBLAS, if the format is bf16
    int copies;
    size_t bytes; // of the source of one copy
    int64_t rows; // how many the calls take, which the caller sets
};

// A compact device matrix that repeats the rows of the host's.
nib_matrix repeat_on_device(const nib_matrix *sample, int64_t rows);

// A layer like the sample but of another size, whose planes are on the device and unwritten.
struct layer new_device_layer(nib_context *cpu, const struct layer *sample, int64_t experts,
                              int64_t rows);

void load_workload(nib_context *cpu, nib_context *gpu, struct workload *work, const char *format,
                   struct scenario scenario);
void free_workload(nib_context *cpu, struct workload *work);

// Queues one product. Each call routes as other tokens do, so that it finds its experts cold.
void queue_product(nib_context *gpu, const struct workload *work, struct turn turn);

// Runs the product, and gives the error of its last token.
double product_error(nib_context *gpu, const struct workload *work);

// The mean bytes of weights that one of so many calls reads.
double bytes_read(const struct workload *work, int calls);

#endif
