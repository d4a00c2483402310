// Reading part of one expert of a layer, into a worker's memory.
#ifndef NIB_REWRITE_PARTS_H
#define NIB_REWRITE_PARTS_H

#include "model/queries.h"
#include "rewrite/workers.h"

nib_status nib_read_part(struct worker *worker, const nib_layer *layer, const nib_part *part,
                         nib_quantized *quantized);

// The part's values, compact. They are the mapped bytes if those will do.
nib_status nib_part_floats(struct worker *worker, const nib_layer *layer, const nib_part *part,
                           nib_dtype dtype, nib_matrix *floats);

static inline void forget_part(const nib_layer *layer, const nib_part *part) {
    nib_release_part(layer, part, part->rows.end == layer->rows);
}

#endif
