// Counts the steps that the back end runs, and their time, over the whole process.
#ifndef NIB_GGML_USAGE_H
#define NIB_GGML_USAGE_H

#include "tensors.h"

enum step {
    STEP_PRODUCT,
    STEP_SHARED_PRODUCTS,
    STEP_EXPERT_PRODUCT,
    STEP_DENSE_LAYER,
    STEP_EXPERT_LAYER,
    STEP_ATTENTION,
    STEP_NORM,
    STEP_LOOKUP,
    STEP_DELEGATED,
    STEPS
};

int64_t nanoseconds_now(void);

// Counts a step that ends now.
void count_step(enum step step, int64_t began);

// Gives the name of a step, with its totals; NULL past the last.
EXPORTED const char *ggml_nibblas_usage(int step, int64_t *calls, int64_t *nanoseconds);

#endif
