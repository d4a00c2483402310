#ifndef NIB_REWRITE_DESCRIPTION_H
#define NIB_REWRITE_DESCRIPTION_H

#include "rewrite/job.h"
#include "rewrite/text.h"

// Makes the "quantization_config", and ModelOpt's own file. Each stays empty if there is none.
nib_status nib_describe_output(struct job *job, struct text *text, struct text *modelopt_file);

#endif
