// The files that go with a model's weights: tokenizer, templates, modules, licence and code.
#ifndef NIB_REWRITE_SIDE_FILES_H
#define NIB_REWRITE_SIDE_FILES_H

#include "rewrite/job.h"

// Refuses an input whose weights are not the whole model, since an adapter changes them.
nib_status nib_refuse_adapter(struct job *job);

// Makes the output's side files, which do not include config.json, and adds the pieces that fill
// them. Notes whatever else the input's folder holds.
nib_status nib_add_side_files(struct job *job);

#endif
