// Winograd's inner product, for a chip with adders to spare. It trades a multiply for two
// additions:
//
//     w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
//
// Preparing sums the last term. Widening sums the one before, or else the tile does, in a row after
// its own. It stays exact: a byte fits beside a 16-bit activation, and 32-bit sums may wrap on the
// way, as the tier's dot_shorts() must allow. Only the first two of every four steps are joined,
// which keeps all the ports busy.
#ifndef NIB_CPU_TIERS_OVERRIDES_WINOGRAD_H
#define NIB_CPU_TIERS_OVERRIDES_WINOGRAD_H

#include "cpu/matmul/kernels/decode.h"

_Static_assert(LARGEST_SHORT + UINT8_MAX <= INT16_MAX, "a weight is added to an input");

// Whether winograd_bytes.h joins the first or second two steps of one of a sum's units.
INLINE bool joins_bytes(bool is_last, int turn) { return is_last || turn == 0; }

// The products x0 x1. With bytes, also what the codes are moved by, times their activations, and
// the float in whose last places a sum is kept.
INLINE vint winograd_input_excess(enum form form, vint whole, bool is_last, int limit) {
    if (form == FORM_WINOGRAD)
        return evens(0, whole, whole) * odds(0, whole, whole) & ((lane_numbers() & 6) == 0);
    vint seconds = (vint)_mm512_shuffle_i32x4((__m512i)whole, (__m512i)whole, 0xF5);
    vint products =
        whole * pick((lane_numbers() & 4) == 0, seconds + limit, splat_int(limit - 128));
    if (!joins_bytes(is_last, 1)) return products & (lane_numbers() < UNIT / 2);
    return products - as_int(splat(ROUNDER)) / LANES;
}
#define input_excess winograd_input_excess

#include "cpu/matmul/kernels/table.h"

enum { WINOGRAD_STEPS = 4 };

INLINE void winograd_start(struct shape shape, tile_sums sums, struct headers headers,
                           const uint8_t *notes) {
    start_segment(shape, sums, headers, notes);
    UNROLLED_FOR (v, PANEL_VECTORS) sums[shape.rows][v] = splat_int(0);
}

INLINE void winograd_rows(struct shape shape, step_weights weights, const uint8_t *inputs, int step,
                          tile_sums sums) {
    UNROLLED_FOR (v, PANEL_VECTORS)
        if (shape.source != WIDENED)
            sums[shape.rows][v] = dot_shorts(sums[shape.rows][v], weights[0][v], weights[1][v]);
    UNROLLED_FOR (r, shape.rows) {
        vint words[WINOGRAD_STEPS];
        UNROLLED_FOR (i, WINOGRAD_STEPS) {
            words[i] = broadcast(inputs + input_offset(shape.form, shape.rows, r, 4 * (step + i)));
            UNROLLED_FOR (v, PANEL_VECTORS) {
                if (i == 1)
                    sums[r][v] = dot_shorts(sums[r][v], add_shorts(weights[0][v], words[1]),
                                            add_shorts(weights[1][v], words[0]));
                if (i > 1) sums[r][v] = dot_shorts(sums[r][v], weights[i][v], words[i]);
            }
        }
    }
}

INLINE void winograd_unit(struct shape shape, int unit, const uint8_t *codes, int64_t stream_bytes,
                          const uint8_t *inputs, tile_sums sums) {
    (void)unit;
    UNROLLED_FOR (turn, steps_per_unit(shape.form) / WINOGRAD_STEPS) {
        step_weights weights;
        decode_steps(shape, codes, stream_bytes, turn * WINOGRAD_STEPS, WINOGRAD_STEPS, weights);
        winograd_rows(shape, weights, inputs, turn * WINOGRAD_STEPS, sums);
    }
}

INLINE void winograd_end(struct shape shape, tile_sums sums, struct headers headers,
                         const uint8_t *notes, vfloat *totals) {
    pin_sums(shape, sums);
    UNROLLED_FOR (v, PANEL_VECTORS) {
        vint excess =
            shape.source == WIDENED ? widened_header(headers)->excess[v] : sums[shape.rows][v];
        PIN(excess);
        UNROLLED_FOR (r, shape.rows) sums[r][v] = (vint)((vuint)sums[r][v] - (vuint)excess);
    }
    add_to_totals(shape, sums, headers, notes, totals);
}

INLINE void winograd_widen_unit(int element, enum form form, bool is_last, const uint8_t *codes,
                                const vint *shifts, vint *excess, uint8_t *widened) {
    (void)is_last;
    unit_weights decoded;
    decode_unit(element, form, codes, shifts, decoded);
    UNROLLED_FOR (turn, steps_per_unit(form) / WINOGRAD_STEPS) {
        int step = turn * WINOGRAD_STEPS;
        UNROLLED_FOR (v, PANEL_VECTORS)
            excess[v] = dot_shorts(excess[v], decoded[step][v], decoded[step + 1][v]);
    }
    store_unit(form, decoded, widened);
}

// The four steps' weights and words leave no registers for the totals.
#define TILE(name) winograd_##name
#define TILE_START winograd_start
#define TILE_UNIT winograd_unit
#define TILE_END winograd_end
#define TILE_UNROLLS(...) false
#define TILE_HOLDS_TOTALS(shape) false
#define TILE_WIDEN_UNIT winograd_widen_unit
#include "cpu/matmul/kernels/loop.h"

// Only batches of tall tiles take this form, and most elements only once they are widened.
#define EACH_WINOGRAD_KERNEL(X)                                                                    \
    HEIGHTS_FROM_5(X, winograd, NIB_ELEMENT_INT4, FORM_WINOGRAD)                                   \
    HEIGHTS_FROM_5(X, winograd, INT4_IN_SUB_BLOCKS, FORM_WINOGRAD)                                 \
    HEIGHTS_FROM_5(X, winograd, NIB_ELEMENT_INT8, FORM_WINOGRAD)                                   \
    HEIGHTS_FROM_5(X, winograd, WIDENED, FORM_WINOGRAD)                                            \
    HEIGHTS_FROM_5(X, winograd, WIDENED_IN_SUB_BLOCKS, FORM_WINOGRAD)

EACH_WINOGRAD_KERNEL(DEFINE_KERNEL)
DEFINE_WIDEN(winograd, FORM_WINOGRAD)

#define WINOGRAD_ENTRIES EACH_WINOGRAD_KERNEL(LIST_KERNEL) LIST_WIDEN(winograd, FORM_WINOGRAD)

#endif
