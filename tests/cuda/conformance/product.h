// The steps of a case that multiplies.
#ifndef TESTS_CUDA_CONFORMANCE_PRODUCT_H
#define TESTS_CUDA_CONFORMANCE_PRODUCT_H

#include "device_problem.h"
#include "suite.h"
#include "trial.h"

// A trial on the host and on the device. Its weights, scales and biases have the scenario's dtype.
struct product {
    struct trial trial;
    struct problem host, device;
    struct packed packed;
    enum layout layout;
};

// The caller may change what `host` points to, and then calls load_product.
struct product new_product(const struct scenario *scenario, const char *format, nib_dtype x_dtype);
void load_product(struct product *product, enum layout layout);
void free_product(struct product *product);

// A view of one of the trial's layers, shard or whole, on the device.
nib_quantized layer_to_device(const struct product *product, int index);

// Packs in a graph, into memory of the size that nib_packed_size gives.
nib_weight *pack_in_graph(const nib_quantized *parts, size_t count);

// Reserves just the scratch that the query asks for, and runs the product twice: in a graph with
// NIB_FAST, and directly in another order of threads. Expects the same bits, and gives them.
nib_matrix run_product(const struct product *product, nib_dtype y_dtype);

// Holds every row of y to the bound. Its tokens must repeat those of `host` over and over.
void expect_accuracy(const struct problem *host, const nib_matrix *y);

static inline nib_dtype either_half(int salt) { return choice(2, salt) ? NIB_F16 : NIB_BF16; }

#endif
