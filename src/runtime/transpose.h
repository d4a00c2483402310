// What a back end is told when it transposes planes.
#ifndef NIB_RUNTIME_TRANSPOSE_H
#define NIB_RUNTIME_TRANSPOSE_H

#include <nibblas/nibblas.h>

// AWQ's entries are nibbles, with the even outputs first in each word.
enum transposing {
    TRANSPOSE_WORDS,
    TRANSPOSE_HALVES,
    TRANSPOSE_BYTES,
    TRANSPOSE_NIBBLES,
    TRANSPOSE_FROM_AWQ,
    TRANSPOSE_TO_AWQ
};

// A rectangle of entries in each of some experts.
struct extent {
    int64_t experts, rows, columns;
};

struct transpose_job {
    enum transposing kind;
    nib_plane to, from;
    struct extent extent; // of `from`
};

#endif
