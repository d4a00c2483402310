// Quantizes a layer's floats with scales that every convention can hold. Loaders round scales to
// the model's dtype, and GPTQ and AWQ store them as f16, so those of integers are exact in both.
#ifndef NIB_MODEL_SCALES_H
#define NIB_MODEL_SCALES_H

#include <nibblas/checkpoint.h>

// nib_quantize, for some rows of one of the layer's experts, and planes with strides of 0.
nib_status nib_quantize_portably(nib_context *context, const nib_layer *layer,
                                 const nib_matrix *weights, const nib_quantized *quantized,
                                 const nib_quantize_options *options);

#endif
