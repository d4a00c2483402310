// The steps of a rewrite in which a GGUF output differs from a folder of safetensors.
#ifndef NIB_REWRITE_GGUF_H
#define NIB_REWRITE_GGUF_H

#include "rewrite/job.h"

#define NEEDS_GGUF                                                                                 \
    "GGUF and its formats are made only from a float GGUF file: make one from these safetensors "  \
    "with llama.cpp's convert_hf_to_gguf.py, and quantize that"

// As nib_stored_plan, for a target whose source is a whole layer.
void nib_plan_gguf_target(struct target *target);

// As nib_write_rows.
nib_status nib_write_gguf_rows(struct worker *worker, const struct target *target,
                               const struct piece *piece, const nib_quantized *rows);

// Chooses the output's files, deals the entries into them in order, and writes their headers.
// `output` may be NULL.
nib_status nib_begin_gguf(struct job *job, const char *output);

#endif
