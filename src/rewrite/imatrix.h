// llama.cpp's importance matrices: for each weight, the sums of the squares of its inputs.
#ifndef NIB_REWRITE_IMATRIX_H
#define NIB_REWRITE_IMATRIX_H

#include "rewrite/job.h"

// Sets the job's `imatrix`, from a GGUF file or the older binary one.
nib_status nib_open_imatrix(struct job *job);

// Gives a layer's importance as struct quantizer takes it, or NULL if the file has none.
nib_status nib_find_importance(struct job *job, const nib_layer *layer,
                               const void *const **importance);

// Refuses a file that serves none of the job's targets, and notes what does not match.
nib_status nib_review_imatrix(struct job *job);

#endif
