// The one product loop, and the one loop that widens. Every kernel is one of them with a constant
// source, form and height.
//
// This file is included once for each kind of tile, with TILE(name) defined to give its functions
// a prefix. An override also defines those of the steps below that it replaces.
//
// A compiler inlines all of this into each kernel before it folds any constant. So each function is
// called in as few places as it can be, since every other call multiplies the time to compile.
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
// Takes a segment or a sub-block through those three steps.
#ifndef TILE_SUMS
#define TILE_SUMS TILE(pass_sums)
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

// Forms the exact sums of a segment or a sub-block, and adds them to the totals.
INLINE void TILE(pass_sums)(struct shape shape, struct headers headers, struct invariants fixed,
                            struct cursor *at, vfloat *totals) {
    const uint8_t *notes = at->inputs;
    at->inputs += note_offset(shape.form, shape.rows, 0,
                              shape.has_sub_blocks ? sub_block_notes_end(fixed.type.zero) : NOTES);
    int64_t units = shape.units == ANY_UNITS ? summed_units(shape, fixed, *at) : shape.units;
    int64_t header_bytes = shape.source == WIDENED ? TILE_HEADER_BYTES(shape.form) : 0;
    if (shape.source == WIDENED)
        headers.first = at->codes + widened_header_at(shape.form, shape.folded, units);
    if (shape.folded) at->codes += header_bytes;

    tile_sums sums;
    TILE_START(shape, sums, headers, notes);
    const int at_once = shape.units == ANY_UNITS ? 1 : shape.units;
    do {
        UNROLLED_FOR (unit, at_once) TILE(pass_unit)(shape, unit, fixed, at, sums);
    } while (units -= at_once);
    if (!shape.folded) at->codes += header_bytes;
    TILE_END(shape, sums, headers, notes, totals);
}

// `decoded` has the headers of a packed segment's block, in each stream, if it has sub-blocks.
INLINE void TILE(pass_segment)(struct shape shape, int units, struct invariants fixed,
                               block_headers *decoded, struct cursor *at, vfloat *totals) {
    shape.units = units;
    struct headers headers = {fixed.panel + at->segment->header, fixed.stream_bytes, fixed.type};
    if (shape.source != WIDENED) at->codes = fixed.panel + at->segment->codes;
    vfloat room[MOST_TILE_ROWS * SUMS_STRIDE], *subtotals = totals;
    if (shape.has_sub_blocks) {
        subtotals = TILE_HOLDS_TOTALS(shape) ? room : in_memory(room);
        clear_totals(shape, subtotals);
        headers.first = (const uint8_t *)&decoded[0][at->segment->first_sub_block];
        headers.stream_bytes = sizeof *decoded;
    }
    int64_t left = units_in(at->segment);
    do {
        TILE_SUMS(shape, headers, fixed, at, subtotals);
        headers.first += sizeof(struct header);
    } while (shape.has_sub_blocks && (left -= fixed.sub_block_units) > 0);
    if (shape.has_sub_blocks) {
        add_subtotals(shape, subtotals, at->inputs, totals);
        at->inputs += shape.rows * sizeof(float);
    }
    at->segment++;
}

INLINE void TILE(multiply)(struct shape shape, const struct tile_job *job) {
    const struct invariants fixed = invariants_of(shape, job);
    const struct segment *first = job->layout->segments + job->segments.begin;
    const struct segment *end = job->layout->segments + job->segments.end;
    struct cursor at = {
        .segment = first,
        .codes = job->panel,
        .inputs =
            segment_input(job->weight, job->input, shape.form, job->layout, job->segments.begin),
        .prefetch = job->prefetch,
        .widened = job->widened,
    };

    const int vectors = shape.streams * PANEL_VECTORS;
    const int held_rows = TILE_HOLDS_TOTALS(shape) && !shape.has_sub_blocks ? shape.rows : 0;
    vfloat held[MOST_TILE_ROWS * SUMS_STRIDE], *stored = (vfloat *)job->sums;
    vfloat *totals = held_rows ? held : stored;
    if (job->segments.begin == 0) {
        clear_totals(shape, totals);
    } else {
        UNROLLED_FOR (r, held_rows)
            UNROLLED_FOR (v, vectors) held[r * SUMS_STRIDE + v] = stored[r * SUMS_STRIDE + v];
    }

    block_headers decoded[MOST_STREAMS];
    do {
        if (shape.has_sub_blocks && shape.source != WIDENED && begins_block(at.segment, first)) {
            UNROLLED_FOR (s, shape.streams)
                read_block(shape.source, fixed.panel + at.segment->header + s * fixed.stream_bytes,
                           decoded[s]);
        }
        int unrolled = TILE_UNROLLS(shape, fixed.type.zero, summed_units(shape, fixed, at), 2) ? 2
                       : TILE_UNROLLS(shape, fixed.type.zero, summed_units(shape, fixed, at), 1)
                           ? 1
                           : ANY_UNITS;
        UNROLLED_FOR (units, 3) // makes `unrolled` a constant
            if (units == unrolled) TILE(pass_segment)(shape, units, fixed, decoded, &at, totals);
    } while (at.segment < end);

    UNROLLED_FOR (r, held_rows)
        UNROLLED_FOR (v, vectors) stored[r * SUMS_STRIDE + v] = held[r * SUMS_STRIDE + v];
}

// Widens the units of a segment or a sub-block, and completes their header.
INLINE void TILE(widen_units)(int element, enum form form, const uint8_t *codes, int64_t units,
                              const vint *shifts, struct header *header, uint8_t *widened) {
    vint excess[PANEL_VECTORS] = {0};
    while (units-- > 0) {
        TILE_WIDEN_UNIT(element, form, !units, codes, shifts, excess, widened);
        codes += source_unit_bytes(element, form);
        widened += source_unit_bytes(WIDENED, form);
    }
    UNROLLED_FOR (v, PANEL_VECTORS)
        if (has_excess(form)) header->excess[v] = excess[v];
}

INLINE void TILE(widen)(int element, enum form form, const struct tile_job *job, uint8_t *widened) {
    const struct cpu_weight weight = *job->weight; // which the stores below cannot alias
    struct header_type type = header_type_of(element, form, &weight);
    const struct segment *first = job->layout->segments + job->segments.begin;
    const struct segment *end = job->layout->segments + job->segments.end;
    const uint8_t *panel = job->panel;
    const int64_t sub_block_units =
        comes_in_sub_blocks(element) && weight.sub_block_units ? sub_blocks_of(element).units : 0;
    const bool folded = element == NIB_ELEMENT_E2M1 && folds_scales(&weight, form);
    block_headers decoded;
    for (const struct segment *segment = first; segment < end; segment++) {
        const uint8_t *packed = panel + segment->header, *codes = panel + segment->codes;
        if (sub_block_units && begins_block(segment, first)) read_block(element, packed, decoded);
        const struct header *next = &decoded[segment->first_sub_block];
        int64_t left = units_in(segment), units = sub_block_units ? sub_block_units : left;
        for (; left > 0; left -= units, codes += units * source_unit_bytes(element, form)) {
            struct header *header =
                (struct header *)(widened + widened_header_at(form, folded, units));
            if (sub_block_units)
                copy_header(type.zero, next++, header);
            else
                read_header(element, type, packed, header);
            vint shifts[PANEL_VECTORS];
            UNROLLED_FOR (v, PANEL_VECTORS)
                shifts[v] = code_shifts(form, &weight, header->centre[v]);
            TILE(widen_units)(element, form, codes, units, shifts, header,
                              widened + folded * widened_header_bytes(form));
            UNROLLED_FOR (v, PANEL_VECTORS)
                if (folded) header->centre[v] = folded_start(packed, v);
            widened += widened_header_bytes(form) + units * source_unit_bytes(WIDENED, form);
        }
    }
}

#undef TILE
#undef TILE_START
#undef TILE_UNIT
#undef TILE_END
#undef TILE_SUMS
#undef TILE_UNROLLS
#undef TILE_HOLDS_TOTALS
#undef TILE_HEADER_BYTES
#undef TILE_WIDEN_UNIT
