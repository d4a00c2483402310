// Compact float matrices, read and written one element at a time, and seeded random data.
#ifndef NIBBLAS_CLI_MATRIX_H
#define NIBBLAS_CLI_MATRIX_H

#include <nibblas/nibblas.h>

// Zeroed, for free(). Ends the command when memory runs out.
void *allocate(int64_t rows, int64_t columns, size_t element_bytes);

// The value of a binary float of up to 16 bits, whose top exponent is as ordinary as the others.
double small_float(unsigned code, int exponent_bits, int mantissa_bits);

size_t dtype_bytes(nib_dtype dtype);
double load_float(const void *array, nib_dtype dtype, int64_t index);

// Rounds to nearest, with ties to even.
void store_float(void *array, nib_dtype dtype, int64_t index, double value);

// Each of these gives a matrix whose data is for free().
nib_matrix new_matrix(nib_dtype dtype, int64_t rows, int64_t columns);
nib_matrix gaussian_matrix(uint64_t *seed, nib_dtype dtype, int64_t rows, int64_t columns,
                           double deviation);

size_t matrix_bytes(const nib_matrix *matrix);
nib_matrix first_rows(const nib_matrix *matrix, int64_t rows);

int64_t random_below(uint64_t *seed, int64_t limit);

#endif
