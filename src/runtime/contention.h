// Decides how many of a team's threads to use while other work wants their CPUs.
//
// A parallel region ends only when all of its threads have run, and OpenMP's spin meanwhile. So one
// thread that waits for a CPU turns a region of microseconds into a time slice of milliseconds.
// Slow regions prompt a survey of how long each thread has waited, and those that share a CPU are
// then held back for a while. All times are in nanoseconds.
#ifndef NIB_RUNTIME_CONTENTION_H
#define NIB_RUNTIME_CONTENTION_H

#include <stdbool.h>
#include <stdint.h>

struct contention {
    int most;             // threads, during a hold; otherwise 0
    int64_t since, until; // the hold's times
    int64_t delay;        // the calling thread's, as the hold began
    int64_t patience; // a hold's length, as a multiple of the time that it took to see its cause
    bool is_stale;    // whether the threads' delays include time that was spent in a hold
    int64_t busy;     // the time in regions since the last survey
    int64_t slow;     // the part of that in regions which may have stalled
};

enum { WHOLE_THREAD = 256 };

// How many of `team` a short region should have.
int nib_unhindered_threads(struct contention *state, int team);

// Whether each thread of the next region should report its hindrance.
bool nib_wants_survey(const struct contention *state);

// Up to WHOLE_THREAD, for a thread that has waited so long for a CPU since its last survey.
int64_t nib_hindrance(const struct contention *state, int64_t delay);

// `hindrance` is the sum over the team, or 0 if there was no survey.
void nib_note_region(struct contention *state, int team, int64_t began, int64_t hindrance);

#endif
