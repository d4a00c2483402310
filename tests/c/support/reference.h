// The three products in float64, and the errors that docs/numerics.md allows them.
#ifndef TESTS_REFERENCE_H
#define TESTS_REFERENCE_H

#include "product.h"

// By precision.
struct errors {
    double typical[2]; // the worst row's error, as a share of the bound for ordinary activations
    double worst[2];   // the worst output's, as a share of what rounding could do at most
};

// Runs the product in both precisions. `weights` has each layer's decoded weights.
struct errors measure_errors(const struct product *product, const double *const weights[2]);

// Fails unless every share is at most 1.
void assert_product_is_right(const struct product *product, const double *const weights[2]);

#endif
