// The ways in which checkpoints store routed experts, and which of them a model's loaders read.
//
//   one each         mlp.experts.3.gate_proj, mlp.experts.3.up_proj, mlp.experts.3.down_proj
//   joined stacks    mlp.experts.gate_up_proj, mlp.experts.down_proj
//   MLX's stacks     mlp.switch_mlp.gate_proj, mlp.switch_mlp.up_proj, mlp.switch_mlp.down_proj
#ifndef NIB_MODEL_EXPERTS_H
#define NIB_MODEL_EXPERTS_H

#include "model/queries.h"
#include "runtime/pool.h"

// A layer, a whole stack, or some rows of one expert in a stack as a module of their own.
struct matrix {
    const char *name;
    const nib_layer *layer;
    int64_t expert, first_row, rows;
    bool alternates; // its rows are every other one of the layer's
};

static inline struct matrix whole_layer(const nib_layer *layer) {
    return (struct matrix){layer->name, layer, .rows = layer->rows};
}

static inline bool is_whole_stack(const struct matrix *matrix) {
    return matrix->layer->experts && matrix->name == matrix->layer->name;
}

// The part of its layer that holds these rows of a matrix. `expert` is 0 but in a whole stack.
nib_part nib_matrix_part(const struct matrix *matrix, int64_t expert, nib_range rows);

// Whether the model's loaders take its experts one by one, in place of this stack. For a few
// models, all but transformers do.
bool nib_can_split(const nib_checkpoint *checkpoint, const nib_layer *stack, bool for_transformers);

// Whether they take float experts only in that way too, beside quantized ones.
bool nib_must_split(const nib_checkpoint *checkpoint);

// Whether transformers reads the model's float experts only as joined stacks.
bool nib_reads_only_stacks(const nib_checkpoint *checkpoint);

// Whether the rows of its joined stacks do, in place of all gate rows coming first.
bool nib_alternates_gate_and_up(const nib_checkpoint *checkpoint);

// Whether gpt-oss's own convention can hold this float stack, in MXFP4.
bool nib_is_gpt_oss_stack(const nib_checkpoint *checkpoint, const nib_layer *stack);

// Appends a dense layer as one matrix, or the matrices of a stack that can be split.
nib_status nib_list_matrices(struct pool *pool, const nib_checkpoint *checkpoint,
                             const nib_layer *layer, struct list *matrices);

enum projection { GATE, UP, DOWN, PROJECTIONS };

// The rows of an expert, or of a stack, that are this projection. Its `layer` is NULL if none are.
struct matrix nib_projection_in(const nib_checkpoint *checkpoint, const nib_layer *layer,
                                enum projection which);

// The stack that has this projection for the same block as `layer`, however either is laid out; or
// NULL. `layer` may be another checkpoint's.
const nib_layer *nib_find_stack(const nib_checkpoint *checkpoint, const nib_layer *layer,
                                enum projection which);

struct projections {
    const nib_layer *gate, *up, *down;
};

// Whether it is one of three stacks, as MLX has them and as experts stored one each make them.
bool nib_find_projections(const nib_checkpoint *checkpoint, const nib_layer *stack,
                          struct projections *found);

// The length of the start of a stack's name to which "experts." is joined, for "%.*s".
int nib_experts_parent(const char *name);

// The name that one of a stack's experts has by itself. NULL when out of memory.
const char *nib_expert_name(struct pool *pool, const nib_layer *stack, int64_t expert,
                            const char *projection);

// Whether it names a projection of one routed expert, as "mlp.experts.3.up_proj" does.
bool nib_is_single_expert(const char *name);

// The length of "….experts" at the start of a routed expert's name, or 0.
int nib_experts_prefix(const char *name);

#endif
