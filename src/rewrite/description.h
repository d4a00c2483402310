// Tells the output's convention what its layers are, so that it can write its settings.
#ifndef NIB_REWRITE_DESCRIPTION_H
#define NIB_REWRITE_DESCRIPTION_H

#include "conventions/description.h"
#include "rewrite/job.h"

// Adds "quantization_config" to `config`, and any further documents to `files`, under their names.
nib_status nib_describe_output(struct job *job, struct json config, struct json files);

#endif
