#include "progress.h"

#include "clock.h"
#include "output.h"

#include <math.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

static const int ENDING_SIGNALS[] = {SIGINT, SIGTERM, SIGHUP};
static volatile sig_atomic_t received, listener;

static void remember(int number) {
    received = number;
    if (listener) kill(listener, number);
}

void pass_signals_to(pid_t child) {
    listener = child;
    if (received) remember(received);
}

void obey_signal(void) {
    if (received) (void)raise(received);
}

struct progress begin_progress(const char *label) {
    // A second signal is not caught, so a call that is stuck on its disk can still be ended.
    struct sigaction once = {.sa_handler = remember, .sa_flags = (int)SA_RESETHAND | SA_RESTART};
    for (size_t i = 0; i < COUNT(ENDING_SIGNALS); i++) {
        struct sigaction before;
        sigaction(ENDING_SIGNALS[i], NULL, &before);
        if (before.sa_handler != SIG_IGN) sigaction(ENDING_SIGNALS[i], &once, NULL);
    }
    (void)signal(SIGXFSZ, SIG_IGN); // a limit on file sizes is then an error like a full disk
    return (struct progress){label, isatty(STDERR_FILENO), .began = seconds_now()};
}

static struct phrase on_the_clock(double seconds) {
    int64_t whole = (int64_t)(seconds + 0.999), minutes = whole / 60;
    if (minutes < 60) return phrase("%" PRId64 ":%02" PRId64, minutes, whole % 60);
    return phrase("%" PRId64 ":%02" PRId64 ":%02" PRId64, minutes / 60, minutes % 60, whole % 60);
}

// A line that wrapped could not be drawn over.
static int line_width(void) {
    struct winsize window = {0};
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col ? window.ws_col - 1 : 79;
}

static void draw(const struct progress *progress, int64_t done) {
    enum { MOST_CELLS = 40, BESIDE_CELLS = 36 };
    double share = (double)done / (double)progress->total;
    int width = line_width();
    int cells = width > MOST_CELLS + BESIDE_CELLS ? MOST_CELLS : width - BESIDE_CELLS;
    char bar[MOST_CELLS + 1] = {0}, line[128];
    for (int i = 0; i < cells; i++) bar[i] = i < (int)(share * cells) ? '#' : '-';
    double rate = (double)(done - progress->marked_done) / (progress->drawn - progress->marked);
    (void)snprintf(line, sizeof line, "%s [%s] %3d%%  %s left", progress->label, bar,
                   (int)(100 * share),
                   rate > 0 ? on_the_clock((double)(progress->total - done) / rate).text : "-:--");
    (void)fprintf(stderr, progress->is_on_terminal ? "\r%.*s\x1b[K" : "%.*s\n", width, line);
}

bool show_progress(void *state, int64_t done, int64_t total) {
    static const double FRAME_SECONDS = 0.1, LOG_SECONDS = 60;
    struct progress *progress = state;
    if (total != progress->total || done < progress->marked_done) {
        progress->marked = seconds_now();
        progress->marked_done = done;
        progress->total = total;
    }
    double waited =
        seconds_now() - fmax(progress->drawn, progress->is_on_terminal ? 0 : progress->began);
    if (total && (progress->is_on_terminal ? done == total || waited > FRAME_SECONDS
                                           : waited > LOG_SECONDS)) {
        progress->drawn = seconds_now();
        draw(progress, done);
    }
    return !received;
}

void erase_progress(const struct progress *progress) {
    if (progress->is_on_terminal && progress->drawn > 0) (void)fputs("\r\x1b[K", stderr);
}

double end_progress(const struct progress *progress, const nib_context *context,
                    nib_status status) {
    erase_progress(progress);
    if (status == NIB_CANCELLED) obey_signal();
    must(context, status);
    return seconds_now() - progress->began;
}
