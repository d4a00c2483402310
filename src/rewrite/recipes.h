// llama.cpp's recipes, such as q4_k_m: a format for most layers, and more bits for a few.
#ifndef NIB_REWRITE_RECIPES_H
#define NIB_REWRITE_RECIPES_H

#include "rewrite/choice.h"

struct recipe {
    const char *name, *format;
    uint32_t file_type; // as GGUF's general.file_type has it
};

// Takes a name in either case. NULL if there is no such recipe.
const struct recipe *nib_find_recipe(const char *name);

static inline bool is_codes(const nib_tensor *tensor) {
    return tensor->layer && tensor->layer->tensors[NIB_CODES] == tensor;
}

// Lists the layers of a GGUF input in the order of its tensors. In both, `recipe` may be NULL.
nib_status nib_list_gguf_choices(struct job *job, const char *recipe, struct list *choices);

// Chooses the job's convention and file type.
void nib_settle_gguf(struct job *job, const char *recipe, const struct list *choices);

#endif
