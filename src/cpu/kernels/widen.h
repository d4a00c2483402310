// Decodes a chunk of a panel ahead, so that many tiles share the work.
#ifndef NIB_CPU_KERNELS_WIDEN_H
#define NIB_CPU_KERNELS_WIDEN_H

#include "cpu/kernels/decode.h"

INLINE bool takes_form(int element, enum form form, int64_t rows) {
    return form == form_for(element, NIB_FAST, rows) ||
           form == form_for(element, NIB_ACCURATE, rows);
}

INLINE bool ever_widens(int element, enum form form) {
    return takes_form(element, form, INT32_MAX) && widens(element, form, INT32_MAX);
}

INLINE void widen_unit(int element, enum form form, const uint8_t *codes, uint8_t *widened) {
    vint decoded[UNIT][PANEL_VECTORS];
    UNROLLED_FOR (step, steps_per_unit(form)) {
        UNROLLED_FOR (v, PANEL_VECTORS) {
            decoded[step][v] = decode(element, form, codes, v, step);
            if (is_centred(WIDENED, form) && !is_centred(element, form))
                decoded[step][v] = centre_bytes(element, decoded[step][v]);
            if (step % 2 && takes_matrices(form, MOST_TILE_ROWS))
                to_matrices(&decoded[step - 1][v], &decoded[step][v]);
        }
    }
    UNROLLED_FOR (step, steps_per_unit(form))
        UNROLLED_FOR (v, PANEL_VECTORS)
            store(widened + (step * PANEL_VECTORS + v) * VECTOR, decoded[step][v]);
}

INLINE void widen_as(int element, enum form form, const struct tile_job *job, uint8_t *widened) {
    struct header_type type = header_type_of(element, form, job->weight);
    const struct segment *segment = job->layout->segments + job->segments.begin;
    const struct segment *end = job->layout->segments + job->segments.end;
    const uint8_t *panel = job->panel;
    for (; segment < end; segment++) {
        read_header(element, type, panel + segment->header, (struct header *)widened);
        UNROLLED_FOR (v, PANEL_VECTORS)
            if (folds_scales(job->weight, form))
                ((struct header *)widened)->centre[v] = folded_start(panel + segment->header, v);
        widened += sizeof(struct header);
        const uint8_t *codes = panel + segment->codes;
        for (int64_t units = units_in(segment); units > 0; units--) {
            widen_unit(element, form, codes, widened);
            codes += source_unit_bytes(element, form);
            widened += source_unit_bytes(WIDENED, form);
        }
    }
}

static void widen(const struct tile_job *job, enum form form, uint8_t *widened) {
    UNROLLED_FOR (element, WIDENED) {
        UNROLLED_FOR (f, FORMS) {
            if (ever_widens(element, (enum form)f) &&
                job->weight->format.element == (nib_element)element && form == (enum form)f)
                widen_as(element, (enum form)f, job, widened);
        }
    }
}

#endif
