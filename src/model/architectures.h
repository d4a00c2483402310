// What a layer is, from its name and its model's type. Whatever is not known here stays float.
#ifndef NIB_MODEL_ARCHITECTURES_H
#define NIB_MODEL_ARCHITECTURES_H

#include "model/queries.h"

// The words in the names of the parts of a model that do not handle text, between bars.
extern const char nib_tower_words[];

// Whether the tensor is part of a layer's weight, and not a bias or anything else beside it.
bool nib_is_weight(const nib_tensor *tensor);

bool nib_is_in_tower(const char *name);
bool nib_is_in_block(const char *name);
bool nib_is_embedding(const char *name);
bool nib_is_head(const char *name);
bool nib_is_router(const char *name);

// Whether the model has blocks outside its towers. If not, it is itself a vision or audio model.
bool nib_has_trunk(const nib_checkpoint *checkpoint);

// Whether the model's loaders expect this layer, as a float tensor, with its inputs first.
bool nib_is_stored_transposed(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Why a float layer must not be quantized, towers apart; NULL for a linear layer or a stack of
// them.
const char *nib_why_float(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Whether MLX leaves the model's values as they were, when it converts them.
bool nib_mlx_keeps_values(const nib_checkpoint *checkpoint);

#endif
