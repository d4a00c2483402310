// The progress bar of a long call, and the signals that cancel it.
#ifndef NIBBLAS_CLI_PROGRESS_H
#define NIBBLAS_CLI_PROGRESS_H

#include <nibblas/rewrite.h>

struct progress {
    const char *label;
    bool is_shown; // only on a terminal
    double began, drawn;
};

// From here on, a signal that would end the command cancels the call first, so that it cleans up.
struct progress begin_progress(const char *label);

// A nib_progress, whose state is the struct above.
bool show_progress(void *state, int64_t done, int64_t total);

// Erases the bar and gives the seconds taken. If the call failed, it ends the command instead.
double end_progress(const struct progress *progress, const nib_context *context, nib_status status);

#endif
