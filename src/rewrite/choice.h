// Chooses the matrices of a float checkpoint to quantize.
#ifndef NIB_REWRITE_CHOICE_H
#define NIB_REWRITE_CHOICE_H

#include "rewrite/job.h"

struct choice {
    struct matrix matrix;
    const char *reason; // why it stays float, or NULL
    const char *fusion; // the same for projections that engines fuse
    const char *format; // in GGUF, where each layer has its own
};

// Why a float layer must not be quantized, whatever the format and the loader; or NULL.
const char *nib_why_float(const nib_checkpoint *checkpoint, const nib_layer *layer);

// Gives a reason to those that the job's options say to ignore.
nib_status nib_ignore_as_asked(struct job *job, struct list *choices);

// Lists every layer, with stacks split where they must be, and each fusion's members together. It
// also chooses the job's convention.
nib_status nib_choose_matrices(struct job *job, const nib_format *format, struct list *choices);

#endif
