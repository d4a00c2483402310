// Quantizes a float layer a band of rows at a time, to the values that it would get all at once.
// Packing takes the bands in order, and a rewrite shares them among its threads.
//
// Where a scale spans a whole expert, all its bands are first scanned for the largest magnitude. A
// global scale also spans the same expert of each layer in the fused set.
#ifndef NIB_MODEL_QUANTIZER_H
#define NIB_MODEL_QUANTIZER_H

#include "model/read.h"

struct quantizer {
    const char *name;
    nib_format format;
    nib_rounding rounding;
    const void *const *importance; // NULL, or for each expert NULL or K floats, at any alignment
};

static inline float float_in(const void *floats, int64_t index) {
    float value;
    memcpy(&value, (const char *)floats + 4 * index, sizeof value);
    return value;
}

// The band that a thread quantized last. Its memory serves the next one too.
struct band {
    nib_matrix floats;
    nib_quantized quantized; // compact, with float scales in the layer's dtype
    struct buffer transposed, planes, importance;
};

// The bits of an f32 magnitude, which order as the numbers do. Threads may raise it together.
typedef _Atomic int32_t largest_bits;
enum { INFINITE_BITS = 0x7F800000 };

#define NOT_FINITE "the weights hold NaN or infinity"

// Reads the caller's options, and fills in their rounding.
nib_status nib_read_layers_options(nib_context *context, const nib_layers_options *given,
                                   nib_layers_options *options);

// Lets the library refuse a format, or a rounding for it, before there are any weights.
nib_status nib_try_rounding(nib_context *context, const char *format, nib_rounding rounding);

// Raises `largest` to the largest magnitude in some rows of one expert. NaN and infinity are an
// error, unless they would spoil only their own blocks.
nib_status nib_scan_band(nib_context *context, const struct quantizer *quantizer,
                         const struct selection *piece, largest_bits *largest);

// Scans all that shares a scale with the piece's expert, if the format has such a scale.
nib_status nib_scan_expert(nib_context *context, const struct quantizer *quantizer,
                           const struct selection *piece, largest_bits *largest);

// Gives planes to `band->quantized`, whose format and shape are set.
nib_status nib_place_band(nib_context *context, struct band *band);

// The piece is whole blocks of one expert.
nib_status nib_quantize_band(nib_context *context, const struct quantizer *quantizer,
                             const struct selection *piece, int32_t largest, struct band *band);

void nib_drop_band(nib_context *context, struct band *band);

#endif
