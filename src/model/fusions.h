// The projections that vLLM runs as one product, and so in one format under one global scale.
#ifndef NIB_MODEL_FUSIONS_H
#define NIB_MODEL_FUSIONS_H

#include "model/queries.h"
#include "runtime/pool.h"

struct fusion {
    const char *architectures; // patterns for the config's, by which vLLM chooses its model
    const char *set;           // patterns for the projections' own names
    const char *modules;       // what vLLM's models call the product, between bars
};

// NULL if the layer runs alone.
const struct fusion *nib_fusion_of(const nib_checkpoint *checkpoint, const char *name);

// Names the layer's set within its module. `*key` is NULL if there is none.
nib_status nib_fusion_key(struct pool *pool, const nib_checkpoint *checkpoint, const char *name,
                          const char **key);

#endif
