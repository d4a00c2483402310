// Chooses one option for each item, so that the sum of the losses is least and the bytes fit.
#ifndef NIB_REWRITE_KNAPSACK_H
#define NIB_REWRITE_KNAPSACK_H

#include "runtime/pool.h"

struct item {
    const int64_t *bytes; // [options]
    const double *losses;
    size_t options, chosen;
    size_t index; // for the search's own use
};

// Each item takes its smallest option, if even those do not fit.
nib_status nib_fill_knapsack(struct pool *pool, struct item *items, size_t count, int64_t room);

int64_t nib_chosen_bytes(const struct item *items, size_t count);

#endif
