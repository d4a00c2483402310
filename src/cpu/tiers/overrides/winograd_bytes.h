// Winograd's inner product for 8-bit activations; winograd.h explains it, and comes first.
//
// A code and an activation must now share a byte, so only weights of up to 5 bits take it, and
// their activations stop short of 127 by half the range of the codes. One factor of each product is
// unsigned and the other signed, so widening moves the codes to either side:
//
//     (w0 + limit + x1) (w1 + limit - 128 + x0)
//
// Six of a group's eight steps are joined, which leaves multipliers and adders equally busy.
#ifndef NIB_CPU_TIERS_OVERRIDES_WINOGRAD_BYTES_H
#define NIB_CPU_TIERS_OVERRIDES_WINOGRAD_BYTES_H

#include "cpu/tiers/overrides/winograd.h"

INLINE int limit_beside(int element) { return (UINT8_MAX + 1 - (1 << element_bits(element))) / 2; }

// Only GGUF's formats give up that range, since llama.cpp rounds activations about as coarsely.
// Their groups have one or two units.
static int winograd_byte_limit(const nib_format *format) {
    bool joins = has_spare_adders() && format->scale == NIB_SCALE_F16 && is_narrow(format->element);
    return joins ? limit_beside(format->element) : LARGEST_DIGIT;
}

INLINE vint add_bytes(vint a, vint b) { return (vint)((vubyte)a + (vubyte)b); }

INLINE void winograd_bytes_unit(struct shape shape, int unit, const uint8_t *codes,
                                int64_t stream_bytes, const uint8_t *inputs, tile_sums sums) {
    UNROLLED_FOR (turn, 2) {
        step_weights weights;
        decode_steps(shape, codes, stream_bytes, 2 * turn, 2, weights);
        if (!joins_bytes(unit == shape.units - 1, turn)) {
            UNROLLED_FOR (i, 2) multiply_rows(shape, weights + i, inputs, 2 * turn + i, sums);
            continue;
        }
        UNROLLED_FOR (r, shape.rows) {
            const uint8_t *words = inputs + input_offset(shape.form, shape.rows, r, 8 * turn);
            vint first = broadcast(words), second = broadcast(words + 4);
            UNROLLED_FOR (v, PANEL_VECTORS)
                sums[r][v] = dot_bytes(sums[r][v], add_bytes(weights[0][v], second),
                                       add_bytes(weights[1][v], first), 0);
        }
    }
}

// Sums and their excess both lie in the last places of a float. So one subtraction takes off the
// excess, and converts what is left.
INLINE void winograd_bytes_end(struct shape shape, tile_sums sums, struct headers headers,
                               const uint8_t *notes, vfloat *totals) {
    pin_sums(shape, sums);
    KEEP_LOADS_BELOW();
    UNROLLED_FOR (v, PANEL_VECTORS) {
        vfloat excess = as_float(widened_header(headers)->excess[v]);
        UNROLLED_FOR (r, shape.rows) sums[r][v] = as_int(as_float(sums[r][v]) - excess);
    }
    shape.has_float_sums = true;
    add_to_totals(shape, sums, headers, notes, totals);
}

// Decodes a step that is joined, and moves its codes to their side. A nibble plus 120 is the nibble
// with its top bit copied upward and some bits flipped, so that takes one instruction.
INLINE vint decode_moved(int element, const uint8_t *codes, int vector, int step) {
    if (element != NIB_ELEMENT_INT4)
        return (vint)((vubyte)decode_step(element, codes, vector, step) +
                      (uint8_t)(limit_beside(element) + step % 2 * 128));
    vint word = load(words_at(element, FORM_BYTES, codes, vector, step));
    return step % 2 ? TRANSFORM_BYTES(word, 0x1020408080808080U, 120 + 128)
                    : TRANSFORM_BYTES(word, 0x0102040808080808U, 120);
}

INLINE void winograd_bytes_widen_unit(int element, enum form form, bool is_last,
                                      const uint8_t *codes, const vint *shifts, vint *excess,
                                      uint8_t *widened) {
    (void)shifts;
    UNROLLED_FOR (v, PANEL_VECTORS)
        if (is_last) excess[v] += as_int(splat(ROUNDER));
    unit_weights decoded;
    UNROLLED_FOR (step, steps_per_unit(form)) {
        UNROLLED_FOR (v, PANEL_VECTORS) {
            decoded[step][v] = decode(element, form, codes, v, step);
            if (!joins_bytes(is_last, step / 2)) continue;
            decoded[step][v] = decode_moved(element, codes, v, step);
            if (step % 2)
                excess[v] = dot_bytes(excess[v], decoded[step - 1][v], decoded[step][v], 0);
        }
    }
    store_unit(form, decoded, widened);
}

#define TILE(name) winograd_bytes_##name
#define TILE_UNIT winograd_bytes_unit
#define TILE_END winograd_bytes_end
#define TILE_UNROLLS(shape, zero, units, length) ((length) == 1 || (units) == 2)
#define TILE_WIDEN_UNIT winograd_bytes_widen_unit
#include "cpu/matmul/kernels/loop.h"

// Only batches of 16 rows or more take this form.
#define HEIGHTS_FROM_4(X, ...) X(__VA_ARGS__, 4) HEIGHTS_FROM_5(X, __VA_ARGS__)
#define EACH_WINOGRAD_BYTES_KERNEL(X)                                                              \
    HEIGHTS_FROM_4(X, winograd_bytes, WIDENED, FORM_WINOGRAD_BYTES)                                \
    HEIGHTS_FROM_4(X, winograd_bytes, WIDENED_IN_SUB_BLOCKS, FORM_WINOGRAD_BYTES)

EACH_WINOGRAD_BYTES_KERNEL(DEFINE_KERNEL)
DEFINE_WIDEN(winograd_bytes, FORM_WINOGRAD_BYTES)

#define WINOGRAD_BYTES_ENTRIES                                                                     \
    .byte_limit = winograd_byte_limit,                                                             \
    EACH_WINOGRAD_BYTES_KERNEL(LIST_KERNEL) LIST_WIDEN(winograd_bytes, FORM_WINOGRAD_BYTES)

#endif
