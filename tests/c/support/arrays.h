// Random matrices and quantized weights in guarded buffers, and what their bytes mean.
#ifndef TESTS_ARRAYS_H
#define TESTS_ARRAYS_H

#include <nibblas/nibblas.h>

int64_t dtype_bytes(nib_dtype dtype);

// A bound on the relative error of rounding to the type.
double dtype_precision(nib_dtype dtype);

nib_matrix new_matrix(nib_dtype dtype, int64_t rows, int64_t columns); // all NaN
nib_matrix random_matrix(nib_dtype dtype, int64_t rows, int64_t columns);
int64_t matrix_bytes(const nib_matrix *compact);
double element(const nib_matrix *matrix, int64_t row, int64_t column);
void set_element(const nib_matrix *matrix, int64_t row, int64_t column, double value);

// A format and the choices that go with it.
struct variant {
    const char *format;
    nib_dtype scale_dtype;
    bool act_order;
};

// Every common format, then some with odd groups or act-order. `format` is NULL past the last.
struct variant variant_at(size_t index);

// A weight with compact planes. Their strides are given, so that a test can index them.
nib_quantized new_quantized(struct variant variant, int64_t experts, int64_t rows, int64_t columns);
nib_quantized random_quantized(struct variant variant, int64_t experts, int64_t rows,
                               int64_t columns);

// The next two take a weight made by one of the two above.
uint64_t digest_quantized(uint64_t hash, const nib_quantized *quantized);
const double *decode(const nib_quantized *quantized); // [experts, N, K]

#endif
