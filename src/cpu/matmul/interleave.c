#include "cpu/matmul/interleave.h"

#include "cpu/tiers/overrides/matrix_inputs.h"

#include <string.h>

struct cursor {
    const uint8_t *from;
    uint8_t *to;
    int64_t rows, row;
};

FOLDABLE void copy_pieces(struct cursor *at, int64_t count, int64_t bytes) {
    for (; count > 0; count--, at->from += bytes, at->to += at->rows * bytes)
        memcpy(at->to + at->row * bytes, at->from, (size_t)bytes);
}

static void copy_to_matrices(struct cursor *at, int64_t units, enum form form) {
    const int rows = (int)at->rows, digits = digits_of(form), first = (int)at->row * digits;
    for (; units > 0; units--, at->to += rows * unit_bytes(form))
        for (int digit = 0; digit < digits; digit++)
            for (int byte = 0; byte < steps_per_unit(form) * 4; byte += MATRIX_INPUTS) {
                memcpy(at->to + matrix_input_offset(form, rows, first + digit, byte), at->from,
                       MATRIX_INPUTS);
                at->from += MATRIX_INPUTS;
            }
}

// `bytes` is a unit's, as a constant, or 0 if the tile lies as matrices.
FOLDABLE void copy_segments(const struct plan *plan, struct cursor at, nib_range segments,
                            int64_t bytes) {
    const enum form form = plan->form;
    const int64_t each = plan->weight->sub_block_units;
    const int notes =
        notes_before(form, each ? sub_block_notes_end(plan->weight->common.format.zero) : NOTES);
    const struct segment *end = plan->layout->segments + segments.end;
    for (const struct segment *one = plan->layout->segments + segments.begin; one < end; one++) {
        const int64_t units = each ? each : units_in(one);
        for (int64_t left = units_in(one); left > 0; left -= units) {
            for (int i = 0; i < NOTES; i++) // a loop of fixed length is unrolled
                if (i < notes) copy_pieces(&at, 1, 4);
            if (!bytes)
                copy_to_matrices(&at, units, form);
            else if (units == 2)
                copy_pieces(&at, 2, bytes);
            else
                copy_pieces(&at, units, bytes);
        }
        if (each) copy_pieces(&at, 1, 4);
    }
}

void nib_cpu_interleave_row(const struct plan *plan, struct tile_input source, int64_t tile,
                            int row, nib_range segments) {
    const struct cpu_weight *weight = plan->weight;
    const enum form form = plan->form;
    const struct tile_input target = tile_input(plan, tile);
    struct cursor at = {segment_input(weight, source, form, plan->layout, segments.begin),
                        segment_input(weight, target, form, plan->layout, segments.begin),
                        target.rows, row};
    if (target.rows == 1)
        memcpy(at.to, at.from,
               (size_t)(segment_input(weight, source, form, plan->layout, segments.end) - at.from));
    else if (has_matrices(weight->tier) && takes_matrices(form, target.rows))
        copy_segments(plan, at, segments, 0);
    else if (unit_bytes(form) == UNIT)
        copy_segments(plan, at, segments, UNIT);
    else if (unit_bytes(form) == 2 * (int64_t)UNIT)
        copy_segments(plan, at, segments, 2 * (int64_t)UNIT);
    else
        copy_segments(plan, at, segments, unit_bytes(FORM_FLOATS));
}
