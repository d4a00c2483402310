// The hidden folder in which an output is built, and the moves that put it in an existing folder.
//
//   lock    held by the run that owns it, so a later run can tell what a killed one left
//   new/    the output
//   old/    the checkpoint that is being moved out. A later run moves it back.
//   gone/   the same, once all of it is out. A later run moves in the rest of new/.
//
// Weights leave first and arrive last, so a folder never loads as a mixture of two models.
#ifndef NIB_REWRITE_STAGING_H
#define NIB_REWRITE_STAGING_H

#include "rewrite/paths.h"

struct staging {
    const char *path; // NULL if there is none
    int lock;
    bool is_needed; // it holds files that could not be moved back
};

// The calls that give a bool leave the cause of a failure in errno.

// Makes one in `folder`.
bool nib_staging_create(struct pool *pool, struct staging *staging, const char *folder);

// Moves it to the one place in `folder` from which that may be filled. Fails with NIB_EXISTS if
// another run's is there.
nib_status nib_staging_claim(nib_context *context, struct pool *pool, struct staging *staging,
                             const char *folder);

// Takes the files `old` out of the claimed `folder`, and puts in the files `new`; or neither. It
// sorts both lists.
bool nib_staging_swap(struct staging *staging, const char *folder, struct list *old,
                      struct list *new);

void nib_staging_remove(struct staging *staging);

// Finishes or undoes the swap of a run that was killed in `folder`, and removes what it left.
nib_status nib_staging_sweep(nib_context *context, struct pool *pool, const char *folder);

#endif
