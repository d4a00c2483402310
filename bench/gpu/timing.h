// Times calls in a graph, and prints each timing as one JSON object.
#ifndef BENCH_GPU_TIMING_H
#define BENCH_GPU_TIMING_H

#include "output.h"

enum { MOST_COPIES = 64 };

// Which call of a graph it is, and which copy of the data it takes.
struct turn {
    int call, copy;
};

// How a case is timed. It is printed, so that peers.py can time other libraries in the same way.
struct method {
    int copies, calls, rounds;
    double rest;      // in seconds, before the first round
    bool is_isolated; // another library's kernel follows each call, so that calls cannot overlap
};

// How many copies of so many bytes keep each other out of the cache.
int copies_for(size_t bytes);

// For calls of so many floating-point operations, on so many rows.
struct method method_for(int copies, int64_t rows, double operations);

// The median seconds of one call, in a graph that goes through the copies in turn.
double time_calls(void (*call)(const void *subject, struct turn turn), const void *subject,
                  struct method method);

struct timing {
    const char *operation, *engine, *format;
    int64_t rows, outputs, inputs;
    struct method method;
    double seconds, bytes, operations, error;
    int64_t experts, top_k;
    struct phrase tuning; // empty for the library's own choice
};

void print_timing(const struct timing *timing);

// From now on, one copy and a few calls are enough.
void only_rehearse(void);

#endif
