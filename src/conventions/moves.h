// The loops that rearrange planes, each spread over the context's threads.
#ifndef NIB_CONVENTIONS_MOVES_H
#define NIB_CONVENTIONS_MOVES_H

#include "conventions/tensors.h"
#include "ops/arrays.h"

enum { ALL_WELL = -1 };

// Returns false for an item whose values must be refused.
typedef bool item_step(const void *job, int64_t item);

// Takes a step for each of `count` items of about `bytes` each. Returns the first that failed.
int64_t nib_for_each(const nib_context *context, int64_t count, int64_t bytes, item_step *step,
                     const void *job);

enum { OUTPUT_NAME_BYTES = 64 };

// Says which output's values were refused.
static inline const char *name_output(char name[OUTPUT_NAME_BYTES], bool in_stack, int64_t expert,
                                      int64_t output) {
    (void)snprintf(name, OUTPUT_NAME_BYTES,
                   in_stack ? "output %" PRId64 " of expert %" PRId64 : "output %" PRId64, output,
                   expert);
    return name;
}

// The plane that begins `bytes` into one of another's rows.
static inline nib_plane plane_from(nib_plane plane, int64_t expert, int64_t row, int64_t bytes) {
    plane.data = plane_row(&plane, expert, row) + bytes;
    return plane;
}

// Copies bytes, each XORed with `flip`.
void nib_copy_rows(const nib_context *context, nib_plane to, nib_plane from, struct extent extent,
                   uint8_t flip);

// Some outputs and groups of a layer's stored zero points, and the plain ones that match them.
struct zeros_job {
    const struct storage *storage;
    nib_plane plain;
    struct extent extent;
    int64_t first_expert, first_row, first_group; // first_row begins a word
};

// For a symmetric format, it checks that every zero point is the middle code.
nib_status nib_unpack_zeros(nib_context *context, const struct zeros_job *job);
void nib_pack_zeros(const nib_context *context, const struct zeros_job *job);

// Gives `piece` the scales and zeros that the tensors hold, in the context's scratch where they
// differ from its own, or refuses if any value would change.
nib_status nib_restate(nib_context *context, const struct storage *storage, struct view *piece);

#endif
