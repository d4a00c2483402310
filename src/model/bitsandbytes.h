// The 4-bit layers of bitsandbytes. Each has a tensor of JSON that states its shape and its blocks.
#ifndef NIB_MODEL_BITSANDBYTES_H
#define NIB_MODEL_BITSANDBYTES_H

#include "model/selection.h"

// If the tensor shows that there is such a layer, this adds it with all of its weight's tensors.
nib_status nib_start_bitsandbytes(const struct settings *settings, const nib_tensor *tensor);

// Sets the format and the shape. It leaves any reason, without the layer's name, in the context.
nib_status nib_identify_bitsandbytes(nib_context *context, struct layer *layer);

// As nib_import_size and nib_import.
nib_status nib_bitsandbytes_read_size(nib_context *context, const struct selection *selection,
                                      size_t *bytes);
nib_status nib_bitsandbytes_read(nib_context *context, const struct selection *selection,
                                 void *memory, nib_quantized *quantized);

#endif
