// How one linear's plain arrays and Marlin's correspond, for preparing and for importing.
#ifndef NIB_LAYOUTS_MARLIN_H
#define NIB_LAYOUTS_MARLIN_H

#include "layouts/marlin_scales.h"
#include "runtime/arena.h"

enum { SHORT_SIDE = 64, LONG_SIDE = 128, MOST_LINEARS = 2 };

static inline bool is_marlin_group(int64_t group) {
    return group == -1 || group == 0 || group == 32 || group == 64 || group == 128;
}

enum marlin_array { CODES, SCALES, ZEROS, BIAS, GLOBAL_SCALE, G_IDX, PERM, MARLIN_ARRAYS };

extern const char *const nib_marlin_array_names[MARLIN_ARRAYS];

static inline nib_grid *marlin_array(nib_marlin_linear *marlin, int array) {
    nib_grid *arrays[] = {&marlin->codes,        &marlin->scales, &marlin->zeros, &marlin->bias,
                          &marlin->global_scale, &marlin->g_idx,  &marlin->perm};
    return arrays[array];
}

struct pairing {
    struct view view;
    nib_matrix bias; // with no rows if there is none
    nib_marlin_linear marlin;
    int64_t group; // 0 for a scale per output
    nib_shape padded;
    int64_t parts; // runs of outputs that are padded separately

    // In the context's scratch.
    uint8_t *spare;   // for one expert's scales, [N, groups], or its bias
    int32_t *indices; // under act-order: room for each input and group
    uint8_t *strips;  // under act-order: for nib_reorder_columns
};

static inline bool has_act_order(const struct pairing *pairing) {
    return pairing->marlin.perm.rows != 0;
}

static inline bool has_fp8_scales(const struct view *view) { return view->rule == RULE_FP8; }

static inline struct runs scale_runs(const struct view *view) {
    return runs_of(view->arrays.scales, view->arrays.experts, view->sizes.scale_rows,
                   view->sizes.scale_columns, view->sizes.scale_bytes);
}

static inline uint8_t *expert_in(const nib_grid *grid, int64_t expert) {
    return (uint8_t *)grid->data + expert * (grid_bytes(grid) / grid->experts);
}

nib_status nib_marlin_check_call(nib_context *context, const void *plain, const void *marlin,
                                 size_t count, const nib_marlin_options *given,
                                 nib_marlin_options *options);

// Given the views' shapes and marlin.interleaved, finds each one's group and parts.
nib_status nib_marlin_check_layer(nib_context *context, struct pairing *pairings, size_t count);

// Given those, the padded shape, the bias's rows and marlin.dtype, describes Marlin's side.
void nib_marlin_describe(struct pairing *pairing);

// Requires `given` to hold just the arrays described, and takes their data.
nib_status nib_marlin_take_arrays(nib_context *context, const nib_marlin_linear *given,
                                  struct pairing *pairing);

// Requires what will be written to lie apart from everything else.
nib_status nib_marlin_check_apart(nib_context *context, struct pairing *pairings, size_t count,
                                  bool imports);

nib_status nib_marlin_take_scratch(nib_context *context, struct pairing *pairings, size_t count);

// Moves one expert's codes, scales, zero points or bias between Marlin's array and `plain`, whose
// rows are outputs and whose entries are already Marlin's. `order` is for codes, and may be NULL.
void nib_marlin_move(nib_context *context, struct pairing *pairing, enum marlin_array array,
                     int64_t expert, nib_plane plain, bool imports, const int32_t *order);

static inline nib_plane plane_of_expert(const nib_plane *plane, int64_t expert) {
    return (nib_plane){plane_row(plane, expert, 0), plane->row_bytes, 0};
}

static inline nib_plane spare_scales(const struct pairing *pairing) {
    int64_t row_bytes = pairing->view.sizes.scale_columns * pairing->marlin.scales.entry_bytes;
    return (nib_plane){pairing->spare, row_bytes, 0};
}

#endif
