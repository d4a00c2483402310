// Integer helpers for sizes and counts, which are never negative.
#ifndef NIB_RUNTIME_NUMBERS_H
#define NIB_RUNTIME_NUMBERS_H

#include "format/anywhere.h"

#include <stdbool.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

ANYWHERE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
ANYWHERE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
ANYWHERE int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }
ANYWHERE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// Sets `result` to a * b + c, unless that overflows.
static inline bool checked_multiply_add(int64_t a, int64_t b, int64_t c, int64_t *result) {
    return !__builtin_mul_overflow(a, b, result) && !__builtin_add_overflow(*result, c, result);
}

static inline int64_t common_divisor(int64_t a, int64_t b) {
    while (b) {
        int64_t rest = a % b;
        a = b, b = rest;
    }
    return a;
}

#endif
