// The files that go with a model's weights: tokenizer, templates, licence and custom code.
#ifndef NIB_REWRITE_SIDE_FILES_H
#define NIB_REWRITE_SIDE_FILES_H

#include "rewrite/folder.h"

#define TEMPLATE_FOLDER "additional_chat_templates"

struct job;

// Whether a file of this name is something that a checkpoint folder holds.
bool nib_is_checkpoint_file(const char *name);

// Copies the input's side files, which do not include config.json.
nib_status nib_copy_side_files(struct job *job, bool with_quantization_configs);

#endif
