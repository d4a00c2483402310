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
    bool folded; // see folds_scales()
    int units;   // of the segment in hand, or ANY_UNITS
};

typedef vint tile_sums[MOST_TILE_ROWS][MOST_VECTORS]; // by row of digits

INLINE void pin_sums(struct shape shape, tile_sums sums) {
    UNROLLED_FOR (r, shape.rows * digits_of(shape.form))
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) PIN(sums[r][v]);
}

INLINE vint note(enum form form, const uint8_t *notes, int row, int which) {
    return broadcast(notes + (row * notes_of(form) + which) * 4);
}

// Arm subtracts faster than it converts, and a sum below 2^22 can be kept in a float's last places.
INLINE bool sums_within_float(struct shape shape) {
    return is_centred(shape.source, shape.form) && shape.form == FORM_BYTES && !shape.folded;
}

// A segment's header in each stream: packed, or a `struct header` if the source is widened.
struct headers {
    const uint8_t *first;
    int64_t stream_bytes;
    struct header_type type;
    const uint8_t *codes; // where the segment's begin, if it is packed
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
                             : note(shape.form, notes, r / digits, NOTE_START + r % digits);
            if (shape.folded) sums[r][v] += folded_start_in(shape, headers, v);
            if (sums_within_float(shape)) sums[r][v] = as_int(splat(ROUNDER));
        }
    }
}

INLINE vint exact_sum(enum form form, tile_sums sums, int row, int vector) {
    if (is_short_form(form)) return sums[row][vector];
    if (form == FORM_BYTES) return finish_bytes(sums[row][vector], 1);
    return finish_bytes(sums[2 * row][vector], 1) +
           finish_bytes(sums[2 * row + 1][vector], DIGIT_BASE);
}

// A sum of 8-bit activations fits 16 bits, and x86 multiplies those faster than 32.
INLINE vint add_product(enum form form, vint sum, vint centre, vint input_sum) {
    if (form == FORM_BYTES && !SIGNED_DOTS) return dot_shorts(sum, centre & 0xFFFF, input_sum);
    return sum + centre * input_sum;
}

// The only rounding steps of a segment. The activations' scale comes first, so that no product
// overflows or vanishes unless its true value does.
INLINE vfloat add_sum(struct shape shape, nib_zero_kind zero, vfloat total, vint sum, vfloat scale,
                      vint centre, vfloat input_scale, vint input_sum) {
    if (zero == NIB_ZERO_POINT) sum = add_product(shape.form, sum, centre, input_sum);
    vfloat value = sums_within_float(shape) ? as_float(sum) - ROUNDER : to_float(sum);
    total = fused(value * input_scale, scale, total);
    if (zero != NIB_ZERO_OFFSET) return total;
    return fused(to_float(input_sum) * input_scale, as_float(centre), total);
}

INLINE void add_segment(struct shape shape, nib_zero_kind zero, tile_sums sums,
                        const struct header *headers, const uint8_t *notes, vfloat *totals) {
    vfloat scales[MOST_VECTORS];
    KEEP_LOADS_BELOW();
    UNROLLED_FOR (v, shape.streams * PANEL_VECTORS)
        scales[v] = headers[v / PANEL_VECTORS].scale[v % PANEL_VECTORS];
    UNROLLED_FOR (r, shape.rows) {
        KEEP_LOADS_BELOW(); // or gcc hoists them all above the branch on `zero`, and spills
        vfloat row[MOST_VECTORS];
        UNROLLED_FOR (v, shape.streams * PANEL_VECTORS) {
            const struct header *header = &headers[v / PANEL_VECTORS];
            vfloat total = totals[r * SUMS_STRIDE + v], scale = scales[v];
            row[v] = is_float_form(shape.form)
                         ? fused(as_float(sums[r][v]), scale, total)
                         : add_sum(shape, zero, total, exact_sum(shape.form, sums, r, v), scale,
                                   header->centre[v % PANEL_VECTORS],
                                   as_float(note(shape.form, notes, r, NOTE_SCALE)),
                                   note(shape.form, notes, r, NOTE_SUM));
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
                vfloat scale = as_float(note(shape.form, notes, r, NOTE_SCALE));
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
    UNROLLED_FOR (i, shape.streams)
        if (shape.source != WIDENED)
            read_header(shape.source, headers.type, headers.first + i * headers.stream_bytes,
                        headers.codes + i * headers.stream_bytes, &read[i]);
    const struct header *decoded = shape.source == WIDENED ? widened_header(headers) : read;
    if (headers.type.zero == NIB_ZERO_NONE)
        add_segment(shape, NIB_ZERO_NONE, sums, decoded, notes, totals);
    else if (headers.type.zero == NIB_ZERO_POINT)
        add_segment(shape, NIB_ZERO_POINT, sums, decoded, notes, totals);
    else
        add_segment(shape, NIB_ZERO_OFFSET, sums, decoded, notes, totals);
}

INLINE void end_segment(struct shape shape, tile_sums sums, struct headers headers,
                        const uint8_t *notes, vfloat *totals) {
    pin_sums(shape, sums);
    add_to_totals(shape, sums, headers, notes, totals);
}

#endif
