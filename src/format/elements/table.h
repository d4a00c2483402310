// Elements that index a table of 16 floats. A rank counts a table's values from the lowest.
#ifndef NIB_FORMAT_ELEMENTS_TABLE_H
#define NIB_FORMAT_ELEMENTS_TABLE_H

#include "format/arithmetic.h"
#include "format/elements/table_values.h"

// A GPU keeps a local table in its instructions.
#ifdef __cplusplus
#define TABLE_DATA const
#else
#define TABLE_DATA static const
#endif

// It reads only the low four bits of each code.
INLINE vfloat table_value(nib_entry entry, vint code) {
    TABLE_DATA float NF4[16] = NF4_VALUES(AS_IS), FP4[16] = BNB_FP4_VALUES(AS_IS);
    return entry == NIB_ENTRY_NF4 ? look_up_floats(NF4, code) : look_up_floats(FP4, code);
}

INLINE vfloat ranked_value(nib_entry entry, vint rank) {
    TABLE_DATA float FP4[16] = {-1,          -2.0f / 3, -0.5f,    -1.0f / 3,  -0.25f,   -1.0f / 6,
                                -1.0f / 192, 0,         0,        1.0f / 192, 1.0f / 6, 0.25f,
                                1.0f / 3,    0.5f,      2.0f / 3, 1};
    return entry == NIB_ENTRY_NF4 ? table_value(entry, rank) : look_up_floats(FP4, rank);
}

// The nearest value is that of this rank or of the next.
INLINE vint rank_below(nib_entry entry, vfloat position) {
    vint rank = splat_int(0);
    UNROLLED_FOR (i, 4) {
        vint next = rank | 8 >> i;
        rank = pick(ranked_value(entry, next) < position, next, rank);
    }
    return min_int(rank, splat_int(14));
}

// A tie goes to the lower value, as in bitsandbytes.
INLINE vint is_nearer_above(vfloat position, vfloat below, vfloat above) {
    return position + position > below + above;
}

INLINE vfloat nearest_in_table(nib_entry entry, vfloat position) {
    vint rank = rank_below(entry, position);
    vfloat below = ranked_value(entry, rank), above = ranked_value(entry, rank + 1);
    return pick_float(is_nearer_above(position, below, above), above, below);
}

INLINE vint encode_in_table(nib_entry entry, vfloat position) {
    TABLE_DATA float FP4_CODES[16] = {11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3};
    vint rank = rank_below(entry, position);
    rank = pick(is_nearer_above(position, ranked_value(entry, rank), ranked_value(entry, rank + 1)),
                rank + 1, rank);
    return entry == NIB_ENTRY_NF4 ? rank : round_to_int(look_up_floats(FP4_CODES, rank));
}

#endif
