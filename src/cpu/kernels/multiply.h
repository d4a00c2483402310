// The one product loop. Every kernel is this loop with a constant source, form and tile.
#ifndef NIB_CPU_KERNELS_MULTIPLY_H
#define NIB_CPU_KERNELS_MULTIPLY_H

#include "cpu/kernels/segment.h"

enum { MOST_STEPS_AT_ONCE = 4 };

// x86 broadcasts each word of activations as it loads it. Arm multiplies by one lane of a vector.
INLINE vint load_inputs(const uint8_t *inputs) {
    return INPUT_WORDS == 1 ? broadcast(inputs) : load(inputs);
}

// `word` chooses among the INPUT_WORDS words that a tier loads at once.
INLINE vint multiply_add(enum form form, vint sum, vint weights, vint inputs, int word) {
    switch (form) {
    case FORM_FLOATS: return dot_floats(sum, weights, inputs, word);
    case FORM_PAIRS: return dot_pairs(sum, weights, inputs);
    case FORM_SHORTS: return dot_shorts(sum, weights, inputs);
    default: return dot_bytes(sum, weights, inputs, word);
    }
}

// A dot product of bf16 pairs is two fused multiply-adds, the second input's first. Floats keep
// that order, so that the two forms give the same bits.
INLINE int step_in_turn(enum form form, int turn) { return turn ^ (form == FORM_FLOATS); }

typedef vint step_weights[MOST_STEPS_AT_ONCE][MOST_VECTORS];

INLINE void multiply_rows(struct shape shape, step_weights weights, const uint8_t *inputs, int step,
                          tile_sums sums) {
    UNROLLED_FOR (r, shape.rows * digits_of(shape.form)) {
        vint words = load_inputs(inputs + input_offset(shape.form, shape.rows, r, 4 * step));
        UNROLLED_FOR (turn, INPUT_WORDS) {
            int word = step_in_turn(shape.form, turn) % INPUT_WORDS;
            UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
                sums[r][v] = multiply_add(shape.form, sums[r][v], weights[word][v], words, word);
        }
    }
}

INLINE void multiply_crossed_rows(struct shape shape, step_weights weights, const uint8_t *inputs,
                                  int step, tile_sums sums) {
    UNROLLED_FOR (r, shape.rows) {
        vint words[CROSSING_STEPS];
        UNROLLED_FOR (i, CROSSING_STEPS) {
            words[i] = broadcast(inputs + input_offset(shape.form, shape.rows, r, 4 * (step + i)));
            UNROLLED_FOR (v, PANEL_VECTORS) {
                if (i == 1)
                    sums[r][v] =
                        dot_crossed(sums[r][v], weights[0][v], weights[1][v], words[0], words[1]);
                if (i > 1) sums[r][v] = dot_shorts(sums[r][v], weights[i][v], words[i]);
            }
        }
    }
}

// An odd last row is paired with whatever follows it, and those sums are dropped.
INLINE void multiply_row_pairs(struct shape shape, step_weights weights, const uint8_t *inputs,
                               int step, tile_sums sums) {
    UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
        if (shape.source != WIDENED) to_matrices(&weights[0][v], &weights[1][v]);
    UNROLLED_FOR (pair, row_pairs(shape.form, shape.rows)) {
        vint rows = load(inputs + input_offset(shape.form, shape.rows, 2 * pair, 4 * step));
        UNROLLED_FOR (half, 2)
            UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
                sums[2 * pair + half][v] =
                    dot_matrices(sums[2 * pair + half][v], weights[half][v], rows);
    }
}

INLINE void multiply_unit(struct shape shape, const uint8_t *codes, int64_t stream_bytes,
                          const uint8_t *inputs, tile_sums sums) {
    bool matrices = takes_matrices(shape.form, shape.rows);
    int vectors = shape.streams * PANEL_VECTORS;
    int at_once = shape.form == FORM_CROSSED ? CROSSING_STEPS : matrices ? 2 : INPUT_WORDS;

    UNROLLED_FOR (turn, steps_per_unit(shape.form) / at_once) {
        int step = (at_once == 1 ? step_in_turn(shape.form, turn) : turn) * at_once;
        step_weights weights;
        UNROLLED_FOR (i, at_once)
            UNROLLED_FOR (v, vectors)
                weights[i][v] =
                    decode(shape.source, shape.form, codes + v / PANEL_VECTORS * stream_bytes,
                           v % PANEL_VECTORS, step + i);
        if (shape.form == FORM_CROSSED)
            multiply_crossed_rows(shape, weights, inputs, step, sums);
        else if (matrices)
            multiply_row_pairs(shape, weights, inputs, step, sums);
        else
            multiply_rows(shape, weights, inputs, step, sums);
    }
}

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
struct course {
    struct header_type type;
    const uint8_t *panel;
    int64_t stream_bytes, prefetch_pace;
};

// How far a kernel has come.
struct cursor {
    const struct segment *segment;
    const uint8_t *codes, *inputs, *prefetch;
};

INLINE void pass_unit(struct shape shape, struct course course, struct cursor *at, tile_sums sums) {
    prefetch_unit(shape, at->prefetch, course.stream_bytes);
    prefetch_inputs(shape, at->inputs);
    multiply_unit(shape, at->codes, course.stream_bytes, at->inputs, sums);
    at->prefetch += course.prefetch_pace;
    at->codes += source_unit_bytes(shape.source, shape.form);
    at->inputs += shape.rows * unit_bytes(shape.form);
}

// `unrolled` is the segment's length as a constant, or 0.
INLINE void pass_segment(struct shape shape, int unrolled, struct course course, struct cursor *at,
                         vfloat *totals) {
    bool widened = shape.source == WIDENED;
    const uint8_t *notes = at->inputs;
    struct headers headers = {widened ? at->codes : course.panel + at->segment->header,
                              course.stream_bytes, course.type};
    at->inputs += shape.rows * notes_of(shape.form) * 4;
    at->codes =
        widened ? at->codes + widened_header_bytes(shape.form) : course.panel + at->segment->codes;

    tile_sums sums;
    start_segment(shape, sums, headers, notes);
    UNROLLED_FOR (unit, unrolled) pass_unit(shape, course, at, sums);
    if (!unrolled) {
        int64_t left = units_in(at->segment);
        do pass_unit(shape, course, at, sums);
        while (--left);
    }
    end_segment(shape, sums, headers, notes, totals);
    at->segment++;
}

INLINE void multiply_tile(struct shape shape, const struct tile_job *job) {
    const struct course course = {header_type_of(shape.source, shape.form, job->weight), job->panel,
                                  job->stream_bytes, job->prefetch_pace};
    const struct segment *end = job->layout->segments + job->segments.end;
    struct cursor at = {
        .segment = job->layout->segments + job->segments.begin,
        .codes = job->panel,
        .inputs = segment_input(job->input, shape.form, job->layout, job->segments.begin),
        .prefetch = job->prefetch,
    };

    // The totals stay in registers if there is room beside the sums.
    const int vectors = shape.streams * PANEL_VECTORS;
    bool small = shape.rows * vectors * (digits_of(shape.form) + 1) <= SUM_REGISTERS &&
                 shape.form != FORM_CROSSED;
    const int held_rows = small ? shape.rows : 0;
    vfloat held[MOST_TILE_ROWS * SUMS_STRIDE], *stored = (vfloat *)job->sums;
    vfloat *totals = small ? held : stored;
    if (job->segments.begin == 0) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (v, vectors) totals[r * SUMS_STRIDE + v] = splat(0);
    } else {
        UNROLLED_FOR (r, held_rows)
            UNROLLED_FOR (v, vectors) held[r * SUMS_STRIDE + v] = stored[r * SUMS_STRIDE + v];
    }

    // A tile that fills the registers spends a tenth of a short segment on its loop.
    bool unrolls = shape.source == WIDENED && shape.form < FORM_CROSSED && !small &&
                   course.type.zero == NIB_ZERO_NONE;
    do {
        if (unrolls && units_in(at.segment) == 2)
            pass_segment(shape, 2, course, &at, totals);
        else if (unrolls && units_in(at.segment) == 1 && !shape.folded)
            pass_segment(shape, 1, course, &at, totals);
        else
            pass_segment(shape, 0, course, &at, totals);
    } while (at.segment < end);

    UNROLLED_FOR (r, held_rows)
        UNROLLED_FOR (v, vectors) stored[r * SUMS_STRIDE + v] = held[r * SUMS_STRIDE + v];
}

#endif
