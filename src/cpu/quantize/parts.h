// Cuts a weight into the parts that the quantizer's kernels take.
//
// A band has a row in each lane. Where rows are too few to fill the lanes or to share among the
// threads, the last ones go alone instead. If its blocks are independent, such a row is folded: its
// pieces become the rows of a band, and what is left past them stays in the row's own band.
#ifndef NIB_CPU_QUANTIZE_PARTS_H
#define NIB_CPU_QUANTIZE_PARTS_H

#include "cpu/quantize/jobs.h"

struct cuts {
    int64_t bands;
    int64_t first_alone;           // a multiple of the lanes, or else all the rows
    int64_t pieces, piece_columns; // of a folded row
    int64_t alone_columns;         // that are taken from the bands
};

// A weight of its own, in the memory of a larger one.
struct part {
    struct view view;
    nib_matrix weights;
};

// A weight of whole blocks with no gaps has the same bytes in any shape. This gives it the shape in
// which a band is one short run of memory, or else leaves it as it is.
void nib_reshape_for_bands(int64_t lanes, struct part *whole);

struct cuts nib_plan_cuts(const struct quantize_job *job, int64_t lanes, int workers);

// What is left of some rows past the pieces.
void nib_cut_rest(const struct quantize_job *job, const struct cuts *cuts, int64_t expert,
                  nib_range rows, struct part *part);

void nib_fold_row(const struct quantize_job *job, const struct cuts *cuts, int64_t expert,
                  int64_t row, struct part *part);

#endif
