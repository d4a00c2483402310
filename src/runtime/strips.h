// Some outputs of a packed weight, which pass through plain arrays a few rows at a time.
#ifndef NIB_RUNTIME_STRIPS_H
#define NIB_RUNTIME_STRIPS_H

#include "runtime/backend.h"

struct strips {
    const struct view *piece; // its shape and global scale, with no other plane and no g_idx
    int64_t first_expert, first_row;

    // Fills or takes a strip of one expert, which begins at this place in the piece. Many threads
    // call it at once.
    void (*move)(const void *argument, const struct view *strip, int64_t expert, int64_t row);
    const void *argument;
};

#endif
