// What reading and rewriting both ask of a layer.
#ifndef NIB_MODEL_QUERIES_H
#define NIB_MODEL_QUERIES_H

#include "conventions/names.h"
#include "conventions/traits.h"

#include <nibblas/checkpoint.h>

// The dtype of a layer that is not quantized.
static inline nib_dtype float_dtype(const nib_layer *layer) {
    return same(layer->format, "bf16") ? NIB_BF16 : same(layer->format, "f16") ? NIB_F16 : NIB_F32;
}

// Whether the model's type matches one of some patterns, as for is_among.
static inline bool is_model(const nib_checkpoint *checkpoint, const char *models) {
    const char *type = nib_checkpoint_config(checkpoint)->model_type;
    return type && is_among(type, models);
}

// As nib_checkpoint_layer, but NULL for a tied head, which the files do not hold.
static inline const nib_layer *stored_layer(const nib_checkpoint *checkpoint, const char *name) {
    const nib_layer *layer = nib_checkpoint_layer(checkpoint, name);
    return layer && same(layer->name, name) ? layer : NULL;
}

// Whether the tensor is part of a layer's weight, and not a bias or anything else beside it.
bool nib_is_weight(const nib_tensor *tensor);

// The layer of this name in the same module, or NULL.
const nib_layer *nib_sibling(const nib_checkpoint *checkpoint, const nib_layer *layer,
                             const char *name);

// Whether the layer's name is that of a Conv1D in some models, and of a linear layer in others.
bool nib_may_be_conv1d(const nib_layer *layer);

// Whether it is GPT-2's Conv1D, which loaders hold as [K, N].
bool nib_is_conv1d(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Whether the model's loaders expect this layer, as a float tensor, with its inputs first.
bool nib_is_stored_transposed(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Rounds floats to the dtype of `to`, which has the same shape.
nib_status nib_convert_matrix(nib_context *context, const nib_matrix *from, const nib_matrix *to);

// Each takes pages out of resident memory. Where the rows of a part are spread over the layer's
// tensors, they stay until the part with the expert's last row.
void nib_release_expert(const nib_layer *layer, int64_t expert);
void nib_release_part(const nib_layer *layer, const nib_part *part);

#endif
