// What the options ask for single layers: to stay float, to take a format, or to be as given.
#ifndef NIB_REWRITE_REQUESTS_H
#define NIB_REWRITE_REQUESTS_H

#include "rewrite/choice.h"

// Afterwards, each module's choices all have a reason, or all have one format and rank.
nib_status nib_apply_requests(struct job *job, struct list *choices);

// Refuses a given layer that the steps since then have left float.
nib_status nib_check_given(struct job *job, const struct list *choices);

#endif
