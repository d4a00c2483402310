// Chooses formats, so that an output has the bits or the size that the options name.
#ifndef NIB_REWRITE_BUDGET_H
#define NIB_REWRITE_BUDGET_H

#include "rewrite/choice.h"

// Changes the format of each choice that has neither a reason nor a rank, to one of `family`,
// which may be NULL.
nib_status nib_meet_budget(struct job *job, const char *family, const struct list *choices);

#endif
