// Turns finished choices into the output's tensors, and the work that fills them.
#ifndef NIB_REWRITE_TARGETS_H
#define NIB_REWRITE_TARGETS_H

#include "rewrite/choice.h"

// Ready for nib_plan_target.
struct target nib_target_of(const struct job *job, const struct matrix *matrix, const char *format);

// The choices must outlive the job.
nib_status nib_add_choices(struct job *job, const struct list *choices);

// Lists the targets that this added in the report, by the input's layers.
nib_status nib_report_plan(struct job *job);

#endif
