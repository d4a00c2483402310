// Quantizes a float layer a piece at a time, to the values that it would get all at once.
#ifndef NIB_MODEL_QUANTIZER_H
#define NIB_MODEL_QUANTIZER_H

#include "model/read.h"

struct quantizer {
    nib_context *context;
    const char *name;
    nib_format format;
    nib_rounding rounding;
    float largest; // of the expert, for the formats that scale it as a whole
    struct buffer floats, planes;
};

// Comes before each expert's pieces.
nib_status nib_begin_expert(struct quantizer *quantizer, const struct selection *piece);

// The result lasts until the next call.
nib_status nib_quantize_piece(struct quantizer *quantizer, const struct selection *piece,
                              nib_quantized *quantized);

void nib_close_quantizer(struct quantizer *quantizer);

#endif
