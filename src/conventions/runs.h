// Moves codes of 3, 5 and 6 bits between their runs and the planes of codes and high bits.
#ifndef NIB_CONVENTIONS_RUNS_H
#define NIB_CONVENTIONS_RUNS_H

#include "conventions/moves.h"

// Some outputs and inputs of a layer's stored codes, and the two planes that match them.
struct runs_job {
    const struct storage *storage;
    nib_plane codes, high_bits;
    struct extent extent;
    int64_t first_expert, first_row, first_column; // first_column begins a run
};

// The planes' rows must have room for whole runs.
void nib_split_runs(const nib_context *context, const struct runs_job *job);

// Zeros follow a row's last code.
void nib_join_runs(const nib_context *context, const struct runs_job *job);

#endif
