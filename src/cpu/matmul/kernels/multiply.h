// The one product loop. Every kernel is this loop with a constant source, form and tile.
#ifndef NIB_CPU_MATMUL_KERNELS_MULTIPLY_H
#define NIB_CPU_MATMUL_KERNELS_MULTIPLY_H

#include "cpu/matmul/kernels/unit.h"

// Covers a unit and its share of a header. Several tiles share the work for a widened unit.
INLINE void prefetch_unit(struct shape shape, const uint8_t *ahead, int64_t stream_bytes) {
    int lines = shape.source == WIDENED
                    ? steps_per_unit(shape.form) / 2
                    : (int)source_unit_bytes(shape.source, shape.form) / CACHE_LINE + 1;
    UNROLLED_FOR (s, shape.streams) {
        UNROLLED_FOR (line, lines) {
            if (shape.source == WIDENED)
                __builtin_prefetch(ahead + line * CACHE_LINE, 0, 2);
            else
                __builtin_prefetch(ahead + s * stream_bytes + line * CACHE_LINE);
        }
    }
}

// Only a tall tile of floats reads its activations faster than the hardware foresees.
INLINE void prefetch_inputs(struct shape shape, const uint8_t *inputs) {
    enum { AHEAD = 1024, TALL = 6 };
    int lines = is_float_form(shape.form) && shape.rows >= TALL
                    ? shape.rows * (int)unit_bytes(shape.form) / CACHE_LINE
                    : 0;
    UNROLLED_FOR (line, lines) __builtin_prefetch(inputs + AHEAD + line * CACHE_LINE);
}

// What stays the same along K.
struct invariants {
    struct header_type type;
    const uint8_t *panel;
    int64_t stream_bytes, prefetch_pace;
};

// How far a kernel has come.
struct cursor {
    const struct segment *segment;
    const uint8_t *codes, *inputs, *prefetch;
};

INLINE void pass_unit(struct shape shape, int unit, struct invariants fixed, struct cursor *at,
                      tile_sums sums) {
    prefetch_unit(shape, at->prefetch, fixed.stream_bytes);
    prefetch_inputs(shape, at->inputs);
    multiply_unit(shape, unit, at->codes, fixed.stream_bytes, at->inputs, sums);
    at->prefetch += fixed.prefetch_pace;
    at->inputs += shape.rows * unit_bytes(shape.form);
    if (!deals_twins(shape)) at->codes += source_unit_bytes(shape.source, shape.form);
}

INLINE void pass_segment(struct shape shape, int units, struct invariants fixed, struct cursor *at,
                         vfloat *totals) {
    shape.units = units;
    const uint8_t *notes = at->inputs;
    at->inputs += shape.rows * notes_of(shape.form) * 4;
    struct headers headers = {at->codes, fixed.stream_bytes, fixed.type};
    if (shape.source == WIDENED) {
        at->codes += shape.twinned ? TWIN_HEADER_BYTES : widened_header_bytes(shape.form);
    } else {
        headers.first = fixed.panel + at->segment->header;
        at->codes = fixed.panel + at->segment->codes;
    }

    tile_sums sums;
    start_segment(shape, sums, headers, notes);
    UNROLLED_FOR (unit, units) pass_unit(shape, unit, fixed, at, sums);
    if (units == ANY_UNITS) {
        int64_t left = units_in(at->segment);
        do pass_unit(shape, 0, fixed, at, sums);
        while (--left);
    }
    end_segment(shape, sums, headers, notes, totals);
    at->segment++;
}

// Whether the totals fit in registers beside the sums.
INLINE bool holds_totals(struct shape shape) {
    int totals = shape.rows * shape.streams * PANEL_VECTORS;
    return totals * (digits_of(shape.form) + 1) <= SUM_REGISTERS && shape.form != FORM_WINOGRAD;
}

// A tile that fills the registers would spend a tenth of a short segment on its loop.
INLINE bool unrolls(struct shape shape, nib_zero_kind zero) {
    return shape.source == WIDENED && !holds_totals(shape) && zero == NIB_ZERO_NONE &&
           !is_float_form(shape.form) && shape.form != FORM_WINOGRAD;
}

INLINE void multiply_tile(struct shape shape, const struct tile_job *job) {
    const struct invariants fixed = {header_type_of(shape.source, shape.form, job->weight),
                                     job->panel, job->stream_bytes, job->prefetch_pace};
    const struct segment *end = job->layout->segments + job->segments.end;
    struct cursor at = {
        .segment = job->layout->segments + job->segments.begin,
        .codes = job->panel,
        .inputs = segment_input(job->input, shape.form, job->layout, job->segments.begin),
        .prefetch = job->prefetch,
    };

    const int vectors = shape.streams * PANEL_VECTORS;
    const int held_rows = holds_totals(shape) ? shape.rows : 0;
    vfloat held[MOST_TILE_ROWS * SUMS_STRIDE], *stored = (vfloat *)job->sums;
    vfloat *totals = held_rows ? held : stored;
    if (job->segments.begin == 0) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (v, vectors) totals[r * SUMS_STRIDE + v] = splat(0);
    } else {
        UNROLLED_FOR (r, held_rows)
            UNROLLED_FOR (v, vectors) held[r * SUMS_STRIDE + v] = stored[r * SUMS_STRIDE + v];
    }

    bool unrolled = shape.twinned || unrolls(shape, fixed.type.zero);
    do {
        if (unrolled && units_in(at.segment) == 2)
            pass_segment(shape, 2, fixed, &at, totals);
        else if (shape.twinned || (unrolled && !shape.folded && units_in(at.segment) == 1))
            pass_segment(shape, 1, fixed, &at, totals);
        else
            pass_segment(shape, ANY_UNITS, fixed, &at, totals);
    } while (at.segment < end);

    UNROLLED_FOR (r, held_rows)
        UNROLLED_FOR (v, vectors) stored[r * SUMS_STRIDE + v] = held[r * SUMS_STRIDE + v];
}

#endif
