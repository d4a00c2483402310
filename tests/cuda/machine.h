// What the conformance cases and the benchmark need of a GPU. card.c provides it on a real one, and
// emulator/runtime.cpp on the host. Any failure ends the program.
#ifndef TESTS_CUDA_MACHINE_H
#define TESTS_CUDA_MACHINE_H

#include <nibblas/nibblas.h>

#ifdef __cplusplus
extern "C" {
#endif

struct machine {
    const char *name;
    int device;
    void *stream; // which everything below uses
    bool is_emulated;
    void *broken_stream; // an emulator's, on which every launch fails
};

struct machine open_machine(void);

// Have an emulator change its order of threads, and the card that later contexts see.
void vary_order(unsigned round);
void vary_card(unsigned round, bool to_hopper);

// How many products the library has given to cuBLASLt, or -1 where that cannot be known.
int64_t cublas_products(void);

// Filled with 0xFF, which is a NaN in every float type.
void *device_allocate(size_t bytes);
void device_release(void *memory);

// These two wait for the stream.
void copy_to_device(void *device, const void *host, size_t bytes);
void copy_to_host(void *host, const void *device, size_t bytes);

void queue_copy(void *to, const void *from, size_t bytes);

// y = x w^T by cuBLAS, on compact bf16 matrices.
void queue_dense_product(const nib_matrix *w, const nib_matrix *x, const nib_matrix *y);

// A tiny kernel that is not the library's. The first call must come before any capture.
void queue_foreign_kernel(void);

// Between these, work goes into the graph and does not run. Allocating or waiting is a failure.
void begin_capture(void);
struct graph *end_capture(void);

// Runs the graph to its end, and gives the seconds that it took.
double replay(const struct graph *graph);
void destroy_graph(struct graph *graph);

#ifdef __cplusplus
}
#endif

#endif
