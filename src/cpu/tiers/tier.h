// What an instruction set provides: a table of kernels, compiled from the kernels/ folders.
// A kernel is a pure function over part of the output. It allocates nothing and starts no threads.
#ifndef NIB_CPU_TIERS_TIER_H
#define NIB_CPU_TIERS_TIER_H

#include "cpu/attention/jobs.h"
#include "cpu/matmul/jobs.h"
#include "cpu/quantize/jobs.h"
#include "cpu/shuffle/jobs.h"

struct tier {
    const char *name;
    int lanes;
    const struct quantize_kernels *quantize;
    const struct shuffle_kernels *shuffle;

    // How to multiply a batch; portable_matmul.c explains each.
    int chunk_bytes, fast_segment_units;
    int (*tile_rows)(enum form form, bool widened);
    enum form (*form_for)(int element, nib_precision precision, int64_t rows);
    int (*streams_for)(enum form form, int rows);
    bool (*widens)(const struct cpu_weight *weight, enum form form, int64_t rows);
    // May join segments of a new weight's layout for `fast`, and may be NULL.
    void (*join_segments)(const struct cpu_weight *weight, struct layout *layout);
    // May hold a format's 8-bit activations below LARGEST_DIGIT, and may be NULL.
    int (*byte_limit)(const nib_format *format);

    void (*prepare_row)(const struct row_job *job);
    void (*widen[FORMS])(const struct tile_job *job, uint8_t *widened);
    tile_kernel *multiply[SOURCES][FORMS][MOST_TILE_ROWS];
    // Each may be NULL, or else does the work of `widen` and of a batch's first tile.
    tile_kernel *widen_and_multiply[SOURCES][FORMS][MOST_TILE_ROWS];
    // Sets a panel's sums for one row, in f32 throughout.
    void (*multiply_floats)(const struct cpu_weight *weight, int64_t expert, int64_t panel,
                            const float *floats, float *sums);
    void (*finish)(const struct finish_job *job);
    void (*unpack_panel)(const struct unpack_job *job, int64_t panel);
    void (*transpose_strip)(const struct output_block *job, const struct view *strip,
                            int64_t first_input);
    // The largest sampled magnitudes, as [class][position]; see cpu/matmul/margins.h.
    void (*sample_peaks)(const struct cpu_weight *weight, int64_t expert, float *peaks);

    void (*pack_panel)(const struct pack_job *job, int64_t expert, int64_t panel, void *scratch);
    void (*activate)(const struct gating *gating, const float *gate_up, float factor, float *result,
                     int64_t count);
    void (*add_scaled)(float *sums, const float *values, float factor, int64_t count);
    void (*score)(nib_scoring scoring, const float *logits, float *scores, int64_t count);
    void (*attend)(const struct query_block *block);
};

static inline int64_t panel_width(const struct tier *tier) {
    return (int64_t)PANEL_VECTORS * tier->lanes;
}

enum { MOST_LEAD = MOST_SUB_BLOCK_UNITS * UNIT };

// Floats of room for a row of `count`: a lead in front, and then padding in whole blocks of
// windows.
static inline int64_t row_room(const struct tier *tier, int64_t count) {
    return MOST_LEAD + round_up(count + MOST_LEAD, (int64_t)OUTLIER_WINDOW * tier->lanes);
}

// The tiers that this machine runs, from the least; NULL past the last.
const struct tier *nib_tier_at(size_t index);

// The best tier that this machine runs and that is no higher than `cap`; NULL for an unknown name.
const struct tier *nib_tier_up_to(const char *cap);

#endif
