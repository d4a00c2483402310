// Decodes a chunk of a panel ahead, so that many tiles share the work.
#ifndef NIB_CPU_MATMUL_KERNELS_WIDEN_H
#define NIB_CPU_MATMUL_KERNELS_WIDEN_H

#include "cpu/matmul/kernels/stage.h"
#include "cpu/matmul/kernels/sub_blocks.h"

INLINE bool ever_widens(int element, enum form form) {
    return takes_form(element, form) &&
           widens(element, form, INT32_MAX, is_integer((nib_element)element));
}

static bool widens_weight(const struct cpu_weight *weight, enum form form, int64_t rows) {
    return widens(source_of(&weight->common.format, false), form, rows,
                  absorbs_zeros(weight, form));
}

INLINE void copy_header(nib_zero_kind zero, const struct header *from, struct header *to) {
    UNROLLED_FOR (v, PANEL_VECTORS) {
        to->scale[v] = from->scale[v];
        if (zero != NIB_ZERO_NONE) to->centre[v] = from->centre[v];
    }
}

// What widening adds to each of a lane's codes, repeated in every byte or half word.
INLINE vint code_shifts(enum form form, const struct cpu_weight *weight, vint centre) {
    vint shift = absorbs_zeros(weight, form) ? centre : splat_int(0);
    if (is_centred(WIDENED, form) && !is_centred(weight->common.format.element, form))
        shift -= sum_offset(weight);
    if (!is_short_form(form)) shift = (shift & 0xFF) | shift_left(shift, 8);
    return (shift & 0xFFFF) | shift_left(shift, 16);
}

typedef vint unit_weights[UNIT][PANEL_VECTORS];

INLINE void decode_unit(int element, enum form form, const uint8_t *codes, const vint *shifts,
                        unit_weights decoded) {
    if (has_table(element) && is_staged(element)) {
        stage_unit(element, codes, (vint *)decoded);
        return;
    }
    bool shifted = is_integer((nib_element)element) || is_centred(WIDENED, form);
    UNROLLED_FOR (step, steps_per_unit(form)) {
        UNROLLED_FOR (v, PANEL_VECTORS) {
            vint weights = decode(element, form, codes, v, step);
            decoded[step][v] = !shifted              ? weights
                               : is_short_form(form) ? add_shorts(weights, shifts[v])
                                                     : (vint)((vubyte)weights + (vubyte)shifts[v]);
        }
    }
}

INLINE void store_unit(enum form form, unit_weights decoded, uint8_t *widened) {
    UNROLLED_FOR (step, steps_per_unit(form))
        UNROLLED_FOR (v, PANEL_VECTORS)
            store(widened + (step * PANEL_VECTORS + v) * VECTOR, decoded[step][v]);
}

// An override may add to `excess` what its tile's sums would be too large by. `is_last` marks
// the last unit of those sums.
INLINE void widen_unit(int element, enum form form, bool is_last, const uint8_t *codes,
                       const vint *shifts, vint *excess, uint8_t *widened) {
    (void)is_last, (void)excess;
    unit_weights decoded;
    decode_unit(element, form, codes, shifts, decoded);
    store_unit(form, decoded, widened);
}

#endif
