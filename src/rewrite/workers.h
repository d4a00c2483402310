// Runs a list of pieces on the context's threads. A piece is read, worked on and written by one
// thread, so it stays in that core's cache and one thread's files overlap another's arithmetic.
#ifndef NIB_REWRITE_WORKERS_H
#define NIB_REWRITE_WORKERS_H

#include "model/quantizer.h"
#include "runtime/pool.h"

#include <nibblas/rewrite.h>

// Sums of squares.
struct energy {
    double error, total;
    bool is_estimate;
};

// What one thread keeps from piece to piece.
struct worker {
    nib_context *context; // with one thread
    struct band band;
    struct buffer buffers[16];
    size_t buffers_taken;
};

// Memory until the piece ends, or NULL. Pieces that ask in the same order reuse it.
void *nib_worker_take(struct worker *worker, int64_t bytes);
void nib_worker_release(struct worker *worker);

// Reads part of one expert. Its planes last until the piece ends.
nib_status nib_worker_read(struct worker *worker, const nib_layer *layer, const nib_part *part,
                           nib_quantized *quantized);

struct piece {
    nib_status (*run)(struct worker *worker, struct piece *piece);
    void *subject;
    int64_t expert;
    nib_range range;
    int64_t bytes;        // its share of the progress
    bool waits;           // for all the pieces before it
    struct energy energy; // which `run` may set,
    struct energy *sum;   // to be added here, in the pieces' order
};

// Adds a copy of `piece` for each `step` of [0, count), and shares its bytes among them.
nib_status nib_add_pieces(struct pool *pool, struct list *pieces, struct piece piece, int64_t count,
                          int64_t step);

// The rows of a piece of about `weights` weights. Pieces may meet there in every convention.
int64_t nib_rows_for(int64_t weights, int64_t columns, const nib_format *format);

// On failure, the context has the message of the first piece that failed.
nib_status nib_run_pieces(nib_context *context, const struct list *pieces, nib_progress *progress,
                          void *progress_state);

#endif
