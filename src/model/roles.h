// What a layer is for. The layers have the answers; these are for the modules of an output, which
// have only names.
#ifndef NIB_MODEL_ROLES_H
#define NIB_MODEL_ROLES_H

#include "model/queries.h"

// The words in the names of the parts of a model that do not handle text, between bars.
extern const char nib_tower_words[];

// Whether the name has one of them, even if the model is nothing but a tower.
bool nib_is_in_tower(const char *name);

bool nib_is_in_draft(const char *name);
bool nib_is_embedding(const char *name);

// Whether it is an output head, or any layer of a draft head.
bool nib_is_head(const char *name);

// Whether it is a head that a model may take from its embedding.
bool nib_may_be_tied(const char *name);

#endif
