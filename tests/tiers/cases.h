// Random problems, made with integer arithmetic alone so that every machine draws the same ones.
#ifndef TESTS_TIERS_CASES_H
#define TESTS_TIERS_CASES_H

#include <nibblas/nibblas.h>

enum { EXPERTS = 3, TOP_K = 2 };

struct test_case {
    int64_t number;
    // If so, codes, scales and activations take any bits. If not, x and the bias are at most 1.
    bool extreme;
    nib_quantized weight;
    nib_matrix x, bias;
    nib_matrix signs; // like x, but all -1, 0 or 1
    nib_rounding rounding;

    nib_quantized gate_up, down; // only some cases have them
    nib_scoring scoring;
    nib_moe_options moe;
};

struct test_case new_case(nib_context *context, int64_t number);

// These draw from the latest case's sequence and memory.
int64_t random_below(int64_t limit);
void *take_bytes(size_t bytes);
void release_case(void);

#endif
