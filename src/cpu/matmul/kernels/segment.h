// How a segment's sums begin, and how they join the totals.
//
// An output is a chain of fused multiply-adds over the segments, in order, and a segment's integer
// sum is exact. So the tile, the form of 16-bit activations and the tier cannot change its bits.
#ifndef NIB_CPU_MATMUL_KERNELS_SEGMENT_H
#define NIB_CPU_MATMUL_KERNELS_SEGMENT_H

#include "cpu/matmul/kernels/prepare.h"

enum { MOST_VECTORS = MOST_STREAMS * PANEL_VECTORS, ANY_UNITS = 0 };

// The constants that make one kernel.
struct shape {
    int source;
    enum form form;
    int rows, streams;
    bool has_sub_blocks;
    bool has_float_sums; // which an override has converted already
    bool folded;         // see folds_scales()
    int units;           // of the segment or sub-block in hand, or ANY_UNITS
};

INLINE struct shape shape_of(int source, enum form form, int rows, bool folded) {
    return (struct shape){
        .source = without_sub_blocks(source),
        .form = form,
        .rows = rows,
        .streams = without_sub_blocks(source) == WIDENED ? 1 : streams_for(form, rows),
        .has_sub_blocks = source >= IN_SUB_BLOCKS,
        .folded = folded,
    };
}

typedef vint tile_sums[MOST_TILE_ROWS][MOST_VECTORS]; // by row of digits

INLINE void pin_sums(struct shape shape, tile_sums sums) {
    UNROLLED_FOR (r, shape.rows * digits_of(shape.form))
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) PIN(sums[r][v]);
}

INLINE void clear_totals(struct shape shape, vfloat *totals) {
    UNROLLED_FOR (r, shape.rows)
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) totals[r * SUMS_STRIDE + v] = splat(0);
}

INLINE vint note(struct shape shape, const uint8_t *notes, int row, int which) {
    return broadcast(notes + note_offset(shape.form, shape.rows, row, (enum note)which));
}

// Arm subtracts faster than it converts, and a sum below 2^22 can be kept in a float's last places.
INLINE bool sums_within_float(struct shape shape) {
    return is_centred(shape.source, shape.form) && shape.form == FORM_BYTES && !shape.folded;
}

// A segment's header in each stream. It is a `struct header` already if the source is widened, and
// so is a sub-block's.
struct headers {
    const uint8_t *first;
    int64_t stream_bytes;
    struct header_type type;
};

INLINE const struct header *widened_header(struct headers headers) {
    return (const struct header *)headers.first;
}

INLINE vint folded_start_in(struct shape shape, struct headers headers, int vector) {
    if (shape.source == WIDENED) return widened_header(headers)->centre[vector];
    return folded_start(headers.first, vector);
}

INLINE void start_segment(struct shape shape, tile_sums sums, struct headers headers,
                          const uint8_t *notes) {
    int digits = digits_of(shape.form);
    UNROLLED_FOR (r, shape.rows * digits) {
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) {
            sums[r][v] = is_float_form(shape.form) || is_centred(shape.source, shape.form)
                             ? splat_int(0)
                             : note(shape, notes, r / digits, NOTE_START + r % digits);
            if (shape.folded) sums[r][v] += folded_start_in(shape, headers, v);
            if (sums_within_float(shape)) sums[r][v] = as_int(splat(ROUNDER));
        }
    }
}

INLINE vint exact_sum(enum form form, tile_sums sums, int row, int vector) {
    if (is_short_form(form) || has_excess(form)) return sums[row][vector];
    if (form == FORM_BYTES) return finish_bytes(sums[row][vector], 1);
    return finish_bytes(sums[2 * row][vector], 1) +
           finish_bytes(sums[2 * row + 1][vector], DIGIT_BASE);
}

// A sum of 8-bit activations fits 16 bits, and x86 multiplies those faster than 32.
INLINE vint add_product(enum form form, vint sum, vint centre, vint input_sum) {
    if (form == FORM_BYTES && !SIGNED_DOTS) return dot_shorts(sum, centre & 0xFFFF, input_sum);
    return sum + centre * input_sum;
}

INLINE vfloat sum_as_float(struct shape shape, vint sum) {
    if (shape.has_float_sums) return as_float(sum);
    return sums_within_float(shape) ? as_float(sum) - ROUNDER : to_float(sum);
}

// The only rounding steps of a segment. The activations' scale comes first, so that no product
// overflows or vanishes unless its true value does.
INLINE vfloat add_sum(struct shape shape, nib_zero_kind zero, vfloat total, vint sum, vfloat scale,
                      vint centre, vfloat input_scale, vint input_sum) {
    if (zero == NIB_ZERO_NONE && may_raise_sums(shape.form))
        return fused(fused(as_float(sum), input_scale, as_float(input_sum)), scale, total);
    if (zero == NIB_ZERO_POINT) sum = add_product(shape.form, sum, centre, input_sum);
    total = fused(sum_as_float(shape, sum) * input_scale, scale, total);
    if (zero != NIB_ZERO_OFFSET) return total;
    return fused(to_float(input_sum) * input_scale, as_float(centre), total);
}

// A sub-block's sum joins those before it in its segment, which is then scaled as a whole. With f16
// scales, nothing overflows or vanishes meanwhile.
INLINE vfloat add_sub_block_sum(struct shape shape, nib_zero_kind zero, vfloat subtotal, vint sum,
                                vfloat scale, vint centre, vint input_sum) {
    if (zero == NIB_ZERO_OFFSET) subtotal = fused(as_float(input_sum), as_float(centre), subtotal);
    return fused(sum_as_float(shape, sum), scale, subtotal);
}

INLINE void add_segment(struct shape shape, nib_zero_kind zero, tile_sums sums,
                        const struct header *headers[], const uint8_t *notes, vfloat *totals) {
    vfloat scales[MOST_VECTORS];
    vint centres[MOST_VECTORS];
    const bool holds_centres = zero != NIB_ZERO_NONE && SUM_REGISTERS >= 16;
    KEEP_LOADS_BELOW();
    UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) {
        scales[v] = headers[v / PANEL_VECTORS]->scale[v % PANEL_VECTORS];
        if (holds_centres) centres[v] = headers[v / PANEL_VECTORS]->centre[v % PANEL_VECTORS];
    }
    UNROLLED_FOR (r, shape.rows) {
        KEEP_LOADS_BELOW(); // or gcc hoists them all above the branch on `zero`, and spills
        vfloat row[MOST_VECTORS];
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) {
            vfloat total = totals[r * SUMS_STRIDE + v], scale = scales[v];
            if (is_float_form(shape.form)) {
                row[v] = fused(as_float(sums[r][v]), scale, total);
                continue;
            }
            vint sum = exact_sum(shape.form, sums, r, v), centre = {0}, input_sum = {0};
            if (zero != NIB_ZERO_NONE)
                centre = holds_centres ? centres[v]
                                       : headers[v / PANEL_VECTORS]->centre[v % PANEL_VECTORS];
            if (zero != NIB_ZERO_NONE || !shape.has_sub_blocks)
                input_sum = note(shape, notes, r, NOTE_SUM);
            row[v] = shape.has_sub_blocks
                         ? add_sub_block_sum(shape, zero, total, sum, scale, centre, input_sum)
                         : add_sum(shape, zero, total, sum, scale, centre,
                                   as_float(note(shape, notes, r, NOTE_SCALE)), input_sum);
        }
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) totals[r * SUMS_STRIDE + v] = row[v];
    }
}

// Scale byte 0 makes a subnormal start, whose last place is worth twice too much.
INLINE void add_folded_segment(struct shape shape, tile_sums sums, struct headers headers,
                               const uint8_t *notes, vfloat *totals) {
    // A tall tile has no registers to keep the starts in.
    if (shape.rows * PANEL_VECTORS >= SUM_REGISTERS) KEEP_LOADS_BELOW();
    vint starts[] = {folded_start_in(shape, headers, 0), folded_start_in(shape, headers, 1)};
    vint least = min_int(starts[0], starts[1]), subnormal = splat_int(FOLDED_MIDDLE);
    bool rare = __builtin_expect(lane_mask(least == subnormal), 0);
    UNROLLED_FOR (halving, 2) { // makes `rare` a constant
        if (halving != rare) continue;
        UNROLLED_FOR (r, shape.rows) {
            KEEP_LOADS_BELOW();
            vfloat row[PANEL_VECTORS];
            UNROLLED_FOR (v, PANEL_VECTORS) {
                vfloat scale = as_float(note(shape, notes, r, NOTE_SCALE));
                if (halving) scale = pick_float(starts[v] == subnormal, scale * 0.5f, scale);
                row[v] = fused(as_float(sums[r][v]) - as_float(starts[v]), scale,
                               totals[r * SUMS_STRIDE + v]);
            }
            UNROLLED_FOR (v, PANEL_VECTORS) totals[r * SUMS_STRIDE + v] = row[v];
        }
    }
}

INLINE void add_to_totals(struct shape shape, tile_sums sums, struct headers headers,
                          const uint8_t *notes, vfloat *totals) {
    if (shape.folded) {
        add_folded_segment(shape, sums, headers, notes, totals);
        return;
    }
    struct header read[MOST_STREAMS];
    const struct header *decoded[MOST_STREAMS];
    UNROLLED_FOR (i, shape.streams) {
        const uint8_t *header = headers.first + i * headers.stream_bytes;
        bool is_packed = shape.source != WIDENED && !shape.has_sub_blocks;
        if (is_packed) read_header(shape.source, headers.type, header, &read[i]);
        decoded[i] = is_packed ? &read[i] : (const struct header *)header;
    }
    if (headers.type.zero == NIB_ZERO_NONE)
        add_segment(shape, NIB_ZERO_NONE, sums, decoded, notes, totals);
    else if (headers.type.zero == NIB_ZERO_POINT && !shape.has_sub_blocks)
        add_segment(shape, NIB_ZERO_POINT, sums, decoded, notes, totals);
    else
        add_segment(shape, NIB_ZERO_OFFSET, sums, decoded, notes, totals);
}

INLINE void end_segment(struct shape shape, tile_sums sums, struct headers headers,
                        const uint8_t *notes, vfloat *totals) {
    pin_sums(shape, sums);
    add_to_totals(shape, sums, headers, notes, totals);
}

// Ends a segment of sub-blocks. `scales` has that of each row's activations.
INLINE void add_subtotals(struct shape shape, const vfloat *subtotals, const uint8_t *scales,
                          vfloat *totals) {
    UNROLLED_FOR (r, shape.rows) {
        vfloat scale = as_float(broadcast(scales + r * 4));
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) {
            int at = r * SUMS_STRIDE + v;
            totals[at] = fused(subtotals[at], scale, totals[at]);
        }
    }
}

#endif
