// What a layer is, from its name and its model's type. Whatever is not known here stays float.
#ifndef NIB_REWRITE_ARCHITECTURES_H
#define NIB_REWRITE_ARCHITECTURES_H

#include "checkpoint/queries.h"
#include "rewrite/pool.h"

// A layer, a whole stack, or some rows of one expert in a stack as a module of their own.
struct matrix {
    const char *name;
    const nib_layer *layer;
    int64_t expert, first_row, rows;
};

static inline bool is_whole_stack(const struct matrix *matrix) {
    return matrix->layer->experts && matrix->name == matrix->layer->name;
}

// The part of its layer that holds these rows of a matrix. `expert` is 0 but in a whole stack.
nib_part nib_matrix_part(const struct matrix *matrix, int64_t expert, nib_range rows);

// The words in the names of the parts of a model that do not handle text, between bars.
extern const char nib_tower_words[];

// Whether the tensor is part of a layer's weight, and not a bias or anything else beside it.
bool nib_is_weight(const nib_tensor *tensor);

bool nib_is_in_tower(const char *name);
bool nib_is_embedding(const char *name);
bool nib_is_head(const char *name);

// Whether the model's loaders expect this layer, as a float tensor, with its inputs first.
bool nib_is_stored_transposed(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Whether the model's modules, once loaded, do not answer to its tensors' names.
bool nib_is_rearranged(const nib_checkpoint *checkpoint);

// Why a float layer must not be quantized; NULL for a linear layer or a stack of them.
const char *nib_why_float(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Whether the model's loaders take quantized experts one by one, in place of this stack. For a few
// models, all but transformers do.
bool nib_can_split(const nib_checkpoint *checkpoint, const nib_layer *stack, bool for_transformers);

// Whether they then take float experts only in that way too.
bool nib_must_split(const nib_checkpoint *checkpoint);

// Whether gpt-oss's own convention can hold this float stack, in MXFP4.
bool nib_is_gpt_oss_stack(const nib_checkpoint *checkpoint, const nib_layer *stack);

// Appends a dense layer as one matrix, or the matrices of a stack that can be split.
nib_status nib_list_matrices(struct pool *pool, const nib_checkpoint *checkpoint,
                             const nib_layer *layer, struct list *matrices);

// Names what engines fuse a projection into, such as q, k and v. `*key` is NULL if there is none.
nib_status nib_fusion_key(struct pool *pool, const char *name, const char **key);

// Whether it names a projection of one routed expert, as "mlp.experts.3.up_proj" does.
bool nib_is_single_expert(const char *name);

// The same, as a target in a compressed-tensors config.
#define SINGLE_EXPERTS "re:.*[.]experts[.][0-9]+[.](.*_proj|w[123]|fc[12])$"

// The length of "….experts" at the start of a routed expert's name, or 0.
int nib_experts_prefix(const char *name);

#endif
