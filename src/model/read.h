// Reads a selection, for expanding and packing.
#ifndef NIB_MODEL_READ_H
#define NIB_MODEL_READ_H

#include "model/buffer.h"
#include "model/selection.h"

// The plain arrays point into the file where they can, and otherwise into the buffer.
nib_status nib_read_selection(nib_context *context, const struct selection *selection,
                              struct buffer *buffer, nib_quantized *quantized);

// Views one expert of a float layer as it is stored.
nib_status nib_stored_floats(nib_context *context, const struct selection *piece,
                             nib_matrix *floats);

// The same as [N, K], by way of the buffer if it is stored transposed.
nib_status nib_view_floats(nib_context *context, const struct selection *piece,
                           struct buffer *buffer, nib_matrix *floats);

// Reads a part, best of one row, for what all rows share. `global_scale` is 0 if there is none.
nib_status nib_peek(nib_context *context, const nib_layer *layer, const nib_part *part,
                    bool *act_order, float *global_scale);

#endif
