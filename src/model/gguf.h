// The layers of a GGUF file. Each is one tensor, whose type and shape say all there is to know.
#ifndef NIB_MODEL_GGUF_H
#define NIB_MODEL_GGUF_H

#include "model/selection.h"

// Fills in the configuration, and adds the layers.
nib_status nib_find_gguf_layers(const struct settings *settings);

// As nib_import_size and nib_import, for a layer in ggml's blocks.
nib_status nib_gguf_read_size(nib_context *context, const struct selection *selection,
                              size_t *bytes);
nib_status nib_gguf_read(nib_context *context, const struct selection *selection, void *memory,
                         nib_quantized *quantized);

#endif
