// Decodes a chunk of a panel ahead, so that many tiles share the work.
#ifndef NIB_CPU_MATMUL_KERNELS_WIDEN_H
#define NIB_CPU_MATMUL_KERNELS_WIDEN_H

#include "cpu/matmul/kernels/block_pairs.h"

INLINE bool ever_widens(int element, enum form form) {
    return takes_form(element, form) &&
           widens(element, form, INT32_MAX, is_integer((nib_element)element));
}

static bool widens_weight(const struct cpu_weight *weight, enum form form, int64_t rows) {
    return widens(weight->common.format.element, form, rows, absorbs_zeros(weight, form));
}

// What widening adds to each of a lane's codes, repeated in every byte or half word.
INLINE vint code_shifts(enum form form, const struct cpu_weight *weight, vint centre) {
    vint shift = absorbs_zeros(weight, form) ? centre : splat_int(0);
    if (is_centred(WIDENED, form) && weight->common.format.bits == 4) shift -= sum_offset(weight);
    if (!is_short_form(form)) shift = (shift & 0xFF) | shift_left(shift, 8);
    return (shift & 0xFFFF) | shift_left(shift, 16);
}

INLINE void widen_unit(int element, enum form form, const uint8_t *codes, const vint *shifts,
                       vint *crossed, uint8_t *widened) {
    bool shifted = is_integer((nib_element)element) || is_centred(WIDENED, form);
    vint decoded[UNIT][PANEL_VECTORS];
    UNROLLED_FOR (step, steps_per_unit(form)) {
        UNROLLED_FOR (v, PANEL_VECTORS) {
            vint weights = decode(element, form, codes, v, step);
            decoded[step][v] = !shifted              ? weights
                               : is_short_form(form) ? add_shorts(weights, shifts[v])
                                                     : (vint)((vubyte)weights + (vubyte)shifts[v]);
            if (form == FORM_WINOGRAD && step % WINOGRAD_STEPS == 1)
                crossed[v] = dot_shorts(crossed[v], decoded[step - 1][v], decoded[step][v]);
            if (step % 2 && takes_matrices(form, MOST_TILE_ROWS))
                to_matrices(&decoded[step - 1][v], &decoded[step][v]);
        }
    }
    UNROLLED_FOR (step, steps_per_unit(form))
        UNROLLED_FOR (v, PANEL_VECTORS)
            store(widened + (step * PANEL_VECTORS + v) * VECTOR, decoded[step][v]);
}

INLINE void widen_as(int element, enum form form, const struct tile_job *job, uint8_t *widened) {
    const struct cpu_weight weight = *job->weight; // which the stores below cannot alias
    struct header_type type = header_type_of(element, form, &weight);
    const struct segment *segment = job->layout->segments + job->segments.begin;
    const struct segment *end = job->layout->segments + job->segments.end;
    const uint8_t *panel = job->panel;
    for (; segment < end; segment++) {
        struct header *header = (struct header *)widened;
        read_header(element, type, panel + segment->header, header);
        vint shifts[PANEL_VECTORS], crossed[PANEL_VECTORS] = {0};
        UNROLLED_FOR (v, PANEL_VECTORS) {
            shifts[v] = code_shifts(form, &weight, header->centre[v]);
            if (folds_scales(&weight, form))
                header->centre[v] = folded_start(panel + segment->header, v);
        }
        widened += widened_header_bytes(form);
        const uint8_t *codes = panel + segment->codes;
        for (int64_t units = units_in(segment); units > 0; units--) {
            widen_unit(element, form, codes, shifts, crossed, widened);
            codes += source_unit_bytes(element, form);
            widened += source_unit_bytes(WIDENED, form);
        }
        UNROLLED_FOR (v, PANEL_VECTORS)
            if (form == FORM_WINOGRAD) header->crossed[v] = -crossed[v];
    }
}

INLINE void widen_twins(const struct tile_job *job, uint8_t *widened) {
    const struct segment *segment = job->layout->segments + job->segments.begin;
    const struct segment *end = job->layout->segments + job->segments.end;
    for (const uint8_t *panel = job->panel; segment < end; segment++) {
        const uint8_t *codes = panel + segment->codes;
        int64_t units = units_in(segment);
        read_twin_scales(panel + segment->header, units, (struct twin_header *)widened);
        find_twin_factors((struct twin_header *)widened);
        widened += TWIN_HEADER_BYTES;
        if (units == 1) {
            widen_unit(NIB_ELEMENT_E2M1, FORM_BYTES, codes, NULL, NULL, widened);
            return;
        }
        UNROLLED_FOR (unit, 2) {
            UNROLLED_FOR (step, steps_per_unit(FORM_BYTES)) {
                UNROLLED_FOR (v, PANEL_VECTORS) {
                    store(widened, decode_twins(codes, unit, v, step));
                    widened += VECTOR;
                }
            }
        }
    }
}

static void widen(const struct tile_job *job, enum form form, uint8_t *widened) {
    if (joins_twins(job->weight, form)) {
        widen_twins(job, widened);
        return;
    }
    UNROLLED_FOR (element, WIDENED) {
        UNROLLED_FOR (f, FORMS) {
            if (ever_widens(element, (enum form)f) &&
                job->weight->common.format.element == (nib_element)element && form == (enum form)f)
                widen_as(element, (enum form)f, job, widened);
        }
    }
}

#endif
