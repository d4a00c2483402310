#include "timing.h"

#include "machine.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { ROUNDS = 7, FEWEST_CALLS = 4, USUAL_CALLS = 16 };

// Between two uses of a weight, which is ten times any L2.
static const int64_t COLD_BYTES = 500 << 20;

// Long products run into the card's power limit, and then vary by up to half. So they start from
// rest, and their graphs are short.
enum { LONG_ROWS = 256 };
static const double REST_SECONDS = 0.1, GRAPH_OPERATIONS = 2.5e12;

static bool is_rehearsal;

void only_rehearse(void) { is_rehearsal = true; }

int copies_for(size_t bytes) {
    int copies = 1;
    while (!is_rehearsal && copies < MOST_COPIES && copies * (int64_t)bytes < COLD_BYTES) copies++;
    return copies;
}

struct method method_for(int copies, int64_t rows, double operations) {
    if (is_rehearsal) return (struct method){copies, 2, 1};
    struct method method = {copies, (USUAL_CALLS + copies - 1) / copies * copies, ROUNDS};
    if (rows < LONG_ROWS) return method;
    method.calls = (int)fmin(method.calls, fmax(GRAPH_OPERATIONS / operations, FEWEST_CALLS));
    method.rest = REST_SECONDS;
    return method;
}

static int ascending(const void *left, const void *right) {
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

double time_calls(void (*call)(const void *subject, struct turn turn), const void *subject,
                  struct method method) {
    call(subject, (struct turn){0});
    if (method.is_isolated) queue_foreign_kernel();
    begin_capture();
    for (int i = 0; i < method.calls; i++) {
        call(subject, (struct turn){i, i % method.copies});
        if (method.is_isolated) queue_foreign_kernel();
    }
    struct graph *graph = end_capture();
    double seconds[ROUNDS];
    usleep((useconds_t)(method.rest * 1e6));
    replay(graph);
    for (int i = 0; i < method.rounds; i++) seconds[i] = replay(graph) / method.calls;
    destroy_graph(graph);
    qsort(seconds, (size_t)method.rounds, sizeof *seconds, ascending);
    return seconds[method.rounds / 2];
}

void print_timing(const struct timing *timing) {
    const struct method *method = &timing->method;
    printf("{\"operation\": \"%s\", \"engine\": \"%s\", \"format\": \"%s\", \"tuning\": \"%s\", ",
           timing->operation, timing->engine, timing->format, timing->tuning.text);
    printf("\"rows\": %" PRId64 ", \"outputs\": %" PRId64 ", \"inputs\": %" PRId64
           ", \"experts\": %" PRId64 ", \"top_k\": %" PRId64 ", ",
           timing->rows, timing->outputs, timing->inputs, timing->experts, timing->top_k);
    printf("\"copies\": %d, \"calls\": %d, \"rounds\": %d, \"rest\": %g, \"is_isolated\": %s, ",
           method->copies, method->calls, method->rounds, method->rest,
           method->is_isolated ? "true" : "false");
    printf("\"seconds\": %g, \"bytes\": %.0f, \"operations\": %.0f, \"error\": %g}\n",
           timing->seconds, timing->bytes, timing->operations, timing->error);
    (void)fflush(stdout);
}
