// Short names for the output's layers. Loaders rename the modules of many models, and add or drop a
// prefix to suit the class, but leave the end of a name alone.
#ifndef NIB_REWRITE_TAILS_H
#define NIB_REWRITE_TAILS_H

#include "rewrite/job.h"

struct tails {
    struct lh_table *owners; // from each ending of a name to how its layers are stored
};

nib_status nib_open_tails(const struct job *job, struct tails *tails);
void nib_close_tails(struct tails *tails);

// The shortest ending of a layer's name that keeps its block's number and a word, and that no layer
// of another format has. NULL if even the whole name is such an ending.
const char *nib_tail_of(const struct tails *tails, const char *name);

#endif
