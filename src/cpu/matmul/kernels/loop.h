// The one product loop, and the one loop that widens. Every kernel is one of them with a constant
// source, form and height.
//
// This file is included once for each kind of tile, with TILE(name) defined to give its functions
// a prefix. An override also defines those of the steps below that it replaces.
#include "cpu/matmul/kernels/multiply.h"

// Sets a segment's sums to their starting values.
#ifndef TILE_START
#define TILE_START start_segment
#endif
// Multiplies one unit into the sums.
#ifndef TILE_UNIT
#define TILE_UNIT multiply_unit
#endif
// Scales the sums, and adds them to the totals.
#ifndef TILE_END
#define TILE_END end_segment
#endif
// Whether a short segment takes unrolled code.
#ifndef TILE_UNROLLS
#define TILE_UNROLLS unrolls
#endif
// Whether the totals stay in registers.
#ifndef TILE_HOLDS_TOTALS
#define TILE_HOLDS_TOTALS holds_totals
#endif
// The size of a widened segment's header.
#ifndef TILE_HEADER_BYTES
#define TILE_HEADER_BYTES widened_header_bytes
#endif
// Decodes one unit into scratch.
#ifndef TILE_WIDEN_UNIT
#define TILE_WIDEN_UNIT widen_unit
#endif

INLINE void TILE(pass_unit)(struct shape shape, int unit, struct invariants fixed,
                            struct cursor *at, tile_sums sums) {
    prefetch_unit(shape, at->prefetch, fixed.stream_bytes);
    prefetch_inputs(shape, at->inputs);
    TILE_UNIT(shape, unit, at->codes, fixed.stream_bytes, at->inputs, sums);
    at->prefetch += fixed.prefetch_pace;
    at->inputs += shape.rows * unit_bytes(shape.form);
    at->codes += source_unit_bytes(shape.source, shape.form);
}

INLINE void TILE(pass_segment)(struct shape shape, int units, struct invariants fixed,
                               struct cursor *at, vfloat *totals) {
    shape.units = units;
    const uint8_t *notes = at->inputs;
    at->inputs += shape.rows * notes_of(shape.form) * 4;
    struct headers headers = {at->codes, fixed.stream_bytes, fixed.type, NULL};
    if (shape.source == WIDENED) {
        at->codes += TILE_HEADER_BYTES(shape.form);
    } else {
        headers.first = fixed.panel + at->segment->header;
        headers.codes = at->codes = fixed.panel + at->segment->codes;
    }

    tile_sums sums;
    TILE_START(shape, sums, headers, notes);
    UNROLLED_FOR (unit, units) TILE(pass_unit)(shape, unit, fixed, at, sums);
    if (units == ANY_UNITS) {
        int64_t left = units_in(at->segment);
        do TILE(pass_unit)(shape, 0, fixed, at, sums);
        while (--left);
    }
    TILE_END(shape, sums, headers, notes, totals);
    at->segment++;
}

INLINE void TILE(pass_segments)(struct shape shape, const struct tile_job *job) {
    const struct invariants fixed = {header_type_in(shape, job->weight), job->panel,
                                     job->stream_bytes, job->prefetch_pace};
    const struct segment *end = job->layout->segments + job->segments.end;
    struct cursor at = {
        .segment = job->layout->segments + job->segments.begin,
        .codes = job->panel,
        .inputs = segment_input(job->input, shape.form, job->layout, job->segments.begin),
        .prefetch = job->prefetch,
    };

    const int vectors = shape.streams * PANEL_VECTORS;
    const int held_rows = TILE_HOLDS_TOTALS(shape) ? shape.rows : 0;
    vfloat held[MOST_TILE_ROWS * SUMS_STRIDE], *stored = (vfloat *)job->sums;
    vfloat *totals = held_rows ? held : stored;
    if (job->segments.begin == 0) {
        UNROLLED_FOR (r, shape.rows)
            UNROLLED_FOR (v, vectors) totals[r * SUMS_STRIDE + v] = splat(0);
    } else {
        UNROLLED_FOR (r, held_rows)
            UNROLLED_FOR (v, vectors) held[r * SUMS_STRIDE + v] = stored[r * SUMS_STRIDE + v];
    }

    do {
        if (TILE_UNROLLS(shape, fixed.type.zero, units_in(at.segment), 2))
            TILE(pass_segment)(shape, 2, fixed, &at, totals);
        else if (TILE_UNROLLS(shape, fixed.type.zero, units_in(at.segment), 1))
            TILE(pass_segment)(shape, 1, fixed, &at, totals);
        else
            TILE(pass_segment)(shape, ANY_UNITS, fixed, &at, totals);
    } while (at.segment < end);

    UNROLLED_FOR (r, held_rows)
        UNROLLED_FOR (v, vectors) stored[r * SUMS_STRIDE + v] = held[r * SUMS_STRIDE + v];
}

// The loop stands twice, so that its shape is a constant in each.
INLINE void TILE(multiply)(int source, enum form form, int rows, const struct tile_job *job) {
    int streams = source == WIDENED ? 1 : streams_for(form, rows);
    struct shape shape = {.source = without_sub_blocks(source),
                          .form = form,
                          .rows = rows,
                          .streams = streams,
                          .has_sub_blocks = source >= IN_SUB_BLOCKS};
    if ((has_codebook(source) || source == WIDENED) && folds_scales(job->weight, form)) {
        shape.folded = true;
        TILE(pass_segments)(shape, job);
    } else {
        TILE(pass_segments)(shape, job);
    }
}

INLINE void TILE(widen)(int element, enum form form, const struct tile_job *job, uint8_t *widened) {
    const struct cpu_weight weight = *job->weight; // which the stores below cannot alias
    struct header_type type = header_type_of(element, form, &weight);
    const struct segment *segment = job->layout->segments + job->segments.begin;
    const struct segment *end = job->layout->segments + job->segments.end;
    const uint8_t *panel = job->panel;
    for (; segment < end; segment++) {
        struct header *header = (struct header *)widened;
        read_header(element, type, panel + segment->header, panel + segment->codes, header);
        vint shifts[PANEL_VECTORS], excess[PANEL_VECTORS] = {0};
        UNROLLED_FOR (v, PANEL_VECTORS) {
            shifts[v] = code_shifts(form, &weight, header->centre[v]);
            if (folds_scales(&weight, form))
                header->centre[v] = folded_start(panel + segment->header, v);
        }
        widened += widened_header_bytes(form);
        const uint8_t *codes = panel + segment->codes;
        for (int64_t units = units_in(segment); units > 0; units--) {
            TILE_WIDEN_UNIT(element, form, codes, shifts, excess, widened);
            codes += source_unit_bytes(element, form);
            widened += source_unit_bytes(WIDENED, form);
        }
        UNROLLED_FOR (v, PANEL_VECTORS)
            if (has_excess(form)) header->start[v] = -excess[v];
    }
}

#undef TILE
#undef TILE_START
#undef TILE_UNIT
#undef TILE_END
#undef TILE_UNROLLS
#undef TILE_HOLDS_TOTALS
#undef TILE_HEADER_BYTES
#undef TILE_WIDEN_UNIT
