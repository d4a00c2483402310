// The progress bar of a long call, and the signals that cancel it.
#ifndef NIBBLAS_CLI_PROGRESS_H
#define NIBBLAS_CLI_PROGRESS_H

#include <nibblas/rewrite.h>

#include <sys/types.h>

struct progress {
    const char *label;
    bool is_on_terminal; // or else a log gets a line each minute
    double began, drawn;

    // The time left goes by the work since then. A run that is resumed begins part of the way.
    double marked;
    int64_t marked_done, total;
};

// From here on, a signal that would end the command cancels the call first, so that it cleans up.
struct progress begin_progress(const char *label);

// A nib_progress, whose state is the struct above.
bool show_progress(void *state, int64_t done, int64_t total);

// Erases the bar and gives the seconds taken. If the call failed, it ends the command instead.
double end_progress(const struct progress *progress, const nib_context *context, nib_status status);

// For work in another process, which then gets those signals too; or for none, with 0.
void pass_signals_to(pid_t child);
void erase_progress(const struct progress *progress);

// Ends the command if such a signal came.
void obey_signal(void);

#endif
