// How a tile's activations lie for Arm's matrix instruction.
#ifndef NIB_CPU_TIERS_OVERRIDES_MATRIX_INPUTS_H
#define NIB_CPU_TIERS_OVERRIDES_MATRIX_INPUTS_H

#include "cpu/tiers/tier.h"

#include <string.h>

enum { MATRIX_INPUTS = 8 }; // of a row, that stay together

static inline bool has_matrices(const struct tier *tier) { return strcmp(tier->name, "i8mm") == 0; }

// With one pair of rows, arranging the weights would cost what the instruction saves.
FOLDABLE bool takes_matrices(enum form form, int rows) {
    return !is_float_form(form) && rows * digits_of(form) > 2;
}

// The instruction reads 8 inputs of two rows as one vector.
FOLDABLE int matrix_input_offset(enum form form, int rows, int digit_row, int byte) {
    if (!takes_matrices(form, rows)) return digit_row * steps_per_unit(form) * 4 + byte;
    return (byte / 8 * rows * digits_of(form) + digit_row) * 8 + byte % 8;
}

#endif
