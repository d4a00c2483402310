// Pairs a checkpoint's layers and tensors with its original's, and reports those without a match.
#ifndef NIB_REWRITE_ORIGINALS_H
#define NIB_REWRITE_ORIGINALS_H

#include "model/experts.h"
#include "model/roles.h"
#include "rewrite/report.h"

struct pairing {
    struct pool *pool;
    struct report *report;
    const nib_checkpoint *checkpoint, *original;
};

// The rows of a layer that have the same rows in the original. A joined stack of experts may have
// its gate and its up projection in two places.
struct pairs {
    struct matrix own[2], original[2];
    size_t count;
};

// Reports what only the original has. It comes before the calls below.
nib_status nib_pair_checkpoints(struct pairing *pairing);

// Each leaves its result alone if there is nothing to compare with.
nib_status nib_pair_layer(struct pairing *pairing, const nib_layer *layer, struct pairs *pairs);
nib_status nib_pair_tensor(struct pairing *pairing, const nib_tensor *tensor,
                           const nib_tensor **original);

#endif
