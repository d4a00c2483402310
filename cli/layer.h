// A quantized weight, with a scalar decoder that shares no code with the library.
#ifndef NIBBLAS_CLI_LAYER_H
#define NIBBLAS_CLI_LAYER_H

#include "matrix.h"

struct layer {
    nib_quantized quantized; // for nib_quantized_release, unless it is a shard
    nib_format format;
    nib_plane_sizes sizes;
};

// Allocates the planes for `weights`, which is [experts * N, K].
struct layer new_layer(nib_context *context, const char *format, const nib_matrix *weights,
                       int64_t experts);

void quantize_layer(nib_context *context, const struct layer *layer, const nib_matrix *weights,
                    nib_rounding rounding);

struct layer shard_layer(nib_context *context, const struct layer *whole, nib_range rows,
                         nib_range columns);

bool is_integer(const nib_format *format);
bool has_sub_blocks(const nib_format *format);

// Whether its codes or scales are always f16, so that it refuses vast weights and loses tiny ones.
bool has_f16_range(const nib_format *format);

// Whether the layers, of one format and shape, hold the same bytes.
bool same_planes(const struct layer *a, const struct layer *b);

// Writes the exact values of one output's K weights.
void decode_row(const struct layer *layer, int64_t expert, int64_t row, double *values);

// How far decoded weights lie from a matrix. The relative error is sqrt(error / total).
struct energy {
    double error, total;
};

// Looks at rows spread evenly over the matrix, about 2^22 weights at most.
struct energy distance_from(const struct layer *layer, const nib_matrix *weights);

#endif
