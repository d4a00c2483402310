// The layers of a checkpoint that `bench` multiplies by.
#ifndef NIBBLAS_CLI_MODEL_H
#define NIBBLAS_CLI_MODEL_H

#include <nibblas/checkpoint.h>

struct skipped {
    const char *name, *reason;
};

struct model {
    nib_checkpoint *checkpoint;
    const nib_layer **layers; // those of one shape together, by format
    size_t layer_count;
    struct skipped *skipped; // the weights of two or more axes that are not among the layers
    size_t skipped_count;
    const char *format; // of the quantized layer with the most outputs, or NULL
};

// Ends the command if the checkpoint does not open, or has no linear layer.
struct model open_model(nib_context *context, const char *path);

// The layer's format if it is quantized, and otherwise the model's.
const char *own_format(const struct model *model, const nib_layer *layer);

// The layer's weights as [outputs, inputs]. Their data is for free().
nib_matrix weights_of(nib_context *context, const nib_layer *layer);

void close_model(const struct model *model);

#endif
