// The part of a layer that a call asks for, and the smaller pieces that it is read in.
#ifndef NIB_MODEL_SELECTION_H
#define NIB_MODEL_SELECTION_H

#include "conventions/part.h"
#include "model/layer.h"

// A checked part of a sound layer.
struct selection {
    const nib_layer *layer;
    nib_part part;
    int64_t band_bytes;    // how much to work on at a time
    int64_t rows, columns; // of the whole layer, with its axes as the call takes them
    bool transposed;
    bool act_order; // give each expert its g_idx, even if that one reorders nothing
};

// The whole blocks that a range touches. A block of 0 is the whole axis.
static inline nib_range whole_blocks(nib_range range, int64_t block, int64_t length) {
    if (!block) return (nib_range){0, length};
    return (nib_range){range.begin - range.begin % block,
                       smaller(round_up(range.end, block), length)};
}

// `axes` may be NIB_AXES_UNKNOWN, for the layer's own.
nib_status nib_select(nib_context *context, const nib_layer *layer, const nib_part *part,
                      nib_axes axes, struct selection *selection);

// Some rows of one expert, in the layer that holds its tensors.
struct selection nib_narrow(const struct selection *selection, int64_t expert, nib_range rows);

// The next rows of the selection to work on, from `begin`. They end on a whole block.
nib_range nib_next_band(const struct selection *selection, int64_t begin);

#endif
