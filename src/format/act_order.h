// Where act-order's inputs lie in a packed weight: sorted by group, in their own order within it,
// and with each group padded to whole units. It is inline because each back end is a library.
#ifndef NIB_FORMAT_ACT_ORDER_H
#define NIB_FORMAT_ACT_ORDER_H

#include "format/format.h"

// `counts` has an entry for each column of scales.
static inline void count_group_inputs(const struct view *view, int64_t expert, int32_t *counts) {
    const int32_t *g_idx = expert_g_idx(view, expert);
    for (int64_t group = 0; group < view->sizes.scale_columns; group++) counts[group] = 0;
    for (int64_t k = 0; k < view->arrays.columns; k++) counts[g_idx[k]]++;
}

// The position of each group's first input.
static inline void find_group_starts(const struct view *view, int64_t expert, int32_t *starts) {
    count_group_inputs(view, expert, starts);
    for (int32_t group = 0, start = 0; group < view->sizes.scale_columns; group++) {
        int32_t count = starts[group];
        starts[group] = start;
        start += (count + UNIT - 1) / UNIT * UNIT;
    }
}

// Sets the entry of `input_at` at each input's position, and leaves those of the padding alone. It
// overwrites `counts`. Returns whether an input moved: GPTQ checkpoints carry a g_idx even if not.
static inline bool sort_inputs(const struct view *view, int64_t expert, int32_t *counts,
                               int32_t *input_at) {
    int32_t *next_position = counts;
    find_group_starts(view, expert, next_position);
    const int32_t *g_idx = expert_g_idx(view, expert);
    bool moved = false;
    for (int32_t k = 0; k < view->arrays.columns; k++) {
        int32_t position = next_position[g_idx[k]]++;
        input_at[position] = k;
        moved |= position != k;
    }
    return moved;
}

#endif
