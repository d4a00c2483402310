// What becomes of each matrix of a float checkpoint. The choices are made in steps:
//
//   choice.c, recipes.c   list the matrices, each with the format that the whole model was given
//   requests.c            applies what was asked for single layers
//   fitting.c             moves those that their format cannot hold to the nearest one that can
//   budget.c              chooses the formats that are still open, if there is a size to meet
#ifndef NIB_REWRITE_CHOICE_H
#define NIB_REWRITE_CHOICE_H

#include "rewrite/job.h"

struct choice {
    struct matrix matrix;
    const char *reason; // why it stays float, or NULL
    const char *fusion; // the same for projections that engines fuse; else its own name
    const char *format;
    size_t rank; // of the request for its format: 0 if there is none, and a later one is higher
    bool is_fused;

    // For a head or an embedding of safetensors, which has a `reason` at first.
    bool is_optional;     // a request or a size may quantize it
    const char *obstacle; // or else why the loaders forbid that, if they are the cause
};

#define GIVEN_RANK SIZE_MAX // of a layer that the caller has quantized

static inline struct choice *choice_at(const struct list *choices, size_t index) {
    return (struct choice *)choices->items + index;
}

// The layer that a plan names: experts that are stored one each go by their stack.
static inline const nib_layer *input_layer(const struct choice *choice) {
    const nib_layer *layer = choice->matrix.layer;
    return layer->stack && !layer->stack->fault ? layer->stack : layer;
}

static inline bool has_budget(const struct job *job) {
    return job->options.bits > 0 || job->options.file_bytes > 0;
}

// The reason of a stack that can be neither split nor held whole.
extern const char nib_stacked[];

// Why a float layer is not quantized unasked, whatever the format and the loader; or NULL.
const char *nib_why_float(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Lists every layer of safetensors, with stacks split where they must be, and each module's members
// together. `format` may be NULL.
nib_status nib_list_choices(struct job *job, const char *format, struct list *choices);

// Where the module ends that begins at `first`. Its members are all in one format, or all float.
size_t nib_end_of_module(const struct list *choices, size_t first);

// Gives a reason to the whole of each module in which some choice has one.
void nib_keep_modules_whole(const struct list *choices);

// Chooses the convention of a safetensors output, which depends on whether any stack stays whole.
nib_status nib_settle_stacks(struct job *job, struct list *choices);

#endif
