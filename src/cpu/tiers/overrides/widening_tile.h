// A batch's first tile, which widens each group just before it multiplies it. Widening alone waits
// for its stores to reach the second-level cache, and here they drain behind the multiplies.
#ifndef NIB_CPU_TIERS_OVERRIDES_WIDENING_TILE_H
#define NIB_CPU_TIERS_OVERRIDES_WIDENING_TILE_H

#include "cpu/tiers/overrides/winograd_bytes.h"

INLINE void widen_and_pass_sums(struct shape shape, struct headers headers, struct invariants fixed,
                                struct cursor *at, vfloat *totals) {
    enum { AHEAD = 2048 }; // what earlier tiles prefetched may have fallen to the third level
    const int element = shape.source;
    const uint8_t *packed = at->codes;
    struct header *header =
        (void *)(at->widened + widened_header_at(shape.form, false, shape.units));
    if (shape.has_sub_blocks)
        copy_header(fixed.type.zero, widened_header(headers), header);
    else
        read_header_as(SCALE_F16, fixed.type, headers.first, header);
    UNROLLED_FOR (unit, shape.units)
        prefetch_unit(shape, packed + AHEAD + unit * source_unit_bytes(element, shape.form), 0);
    const vint shifts[PANEL_VECTORS] = {0};
    shape.source = WIDENED;
    at->codes = at->widened;
    if (shape.form == FORM_BYTES) {
        plain_widen_units(element, shape.form, packed, shape.units, shifts, header, at->widened);
        KEEP_LOADS_BELOW();
        plain_pass_sums(shape, headers, fixed, at, totals);
    } else {
        winograd_bytes_widen_units(element, shape.form, packed, shape.units, shifts, header,
                                   at->widened);
        KEEP_LOADS_BELOW();
        winograd_bytes_pass_sums(shape, headers, fixed, at, totals);
    }
    at->widened = (uint8_t *)header + widened_header_bytes(shape.form);
    at->codes = packed + shape.units * source_unit_bytes(element, shape.form);
}

#define TILE(name) widening_##name
#define TILE_SUMS widen_and_pass_sums
#define TILE_UNROLLS(shape, zero, units, length) ((length) == 1 || (units) == 2)
#include "cpu/matmul/kernels/loop.h"

// In a batch of 16 rows or more, the first tile has 5 or 6 rows.
#define FIRST_HEIGHTS(X, ...) X(widening, __VA_ARGS__, 5) X(widening, __VA_ARGS__, 6)
#define EACH_WIDENING_KERNEL(X)                                                                    \
    FIRST_HEIGHTS(X, NIB_ELEMENT_INT4, FORM_WINOGRAD_BYTES)                                        \
    FIRST_HEIGHTS(X, NIB_ELEMENT_INT5, FORM_WINOGRAD_BYTES)                                        \
    FIRST_HEIGHTS(X, INT2_IN_SUB_BLOCKS, FORM_WINOGRAD_BYTES)                                      \
    FIRST_HEIGHTS(X, INT3_IN_SUB_BLOCKS, FORM_WINOGRAD_BYTES)                                      \
    FIRST_HEIGHTS(X, INT4_IN_SUB_BLOCKS, FORM_WINOGRAD_BYTES)                                      \
    FIRST_HEIGHTS(X, INT5_IN_SUB_BLOCKS, FORM_WINOGRAD_BYTES)                                      \
    FIRST_HEIGHTS(X, INT4_IN_SUB_BLOCKS, FORM_BYTES)                                               \
    FIRST_HEIGHTS(X, INT5_IN_SUB_BLOCKS, FORM_BYTES)                                               \
    FIRST_HEIGHTS(X, INT6_IN_SUB_BLOCKS, FORM_BYTES)

#define LIST_WIDENING_KERNEL(tile, source, form, rows)                                             \
    .widen_and_multiply[source][form][(rows) - 1] = tile##_##source##_##form##_##rows,

EACH_WIDENING_KERNEL(DEFINE_KERNEL)

#define WIDENING_TILE_ENTRIES EACH_WIDENING_KERNEL(LIST_WIDENING_KERNEL)

#endif
