// The tiles and dot products that the two Arm tiers share.
//
// sdot multiplies by one lane of a vector, so one load serves four steps. NEON has no dot product
// of 16-bit integers, so `accurate` takes two digits.
#ifndef NIB_CPU_TIERS_NEON_MATMUL_H
#define NIB_CPU_TIERS_NEON_MATMUL_H

#include "cpu/tiers/neon.h"
#include "cpu/tiers/tier.h"

enum {
    SUM_REGISTERS = 16,
    INPUT_WORDS = 4,
    SIGNED_DOTS = true,
    FOLDS_SCALES = true,
    FAST_SEGMENT_UNITS = 8,
    CHUNK_BYTES = 32 << 10
};

enum { FORMS_TAKEN = 1 << FORM_BYTES | 1 << FORM_DIGITS | 1 << FORM_FLOATS };

INLINE enum form form_for(int element, nib_precision precision, int64_t rows) {
    (void)rows;
    if (!has_integer_values(element)) return FORM_FLOATS;
    return precision == NIB_FAST ? FORM_BYTES : FORM_DIGITS;
}

// A float segment is one long chain, and two of them cannot keep four multipliers busy.
INLINE int streams_for(enum form form, int rows) {
    return form == FORM_FLOATS && rows == 1 ? 2 : 1;
}

// Decoding takes the multipliers' own pipes, so it pays as soon as a third tile would repeat it.
INLINE bool widens(int source, enum form form, int64_t rows, bool zeros) {
    (void)zeros, (void)source;
    return rows * digits_of(form) > 16;
}

INLINE vint dot_shorts(vint sum, vint weights, vint inputs) {
    int16x8_t a = (int16x8_t)weights, b = (int16x8_t)inputs;
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}

// Sums grow in assembly, which keeps each in its register. The lane must be a literal.
#define BY_LANE(instruction, lane)                                                                 \
    case lane:                                                                                     \
        __asm__ volatile(instruction "[" #lane "]" : "+w"(sum) : "w"(weights), "w"(inputs));       \
        break;
#define BY_WORD(instruction)                                                                       \
    switch (word) {                                                                                \
        BY_LANE(instruction, 0)                                                                    \
        BY_LANE(instruction, 1)                                                                    \
        BY_LANE(instruction, 2) BY_LANE(instruction, 3) default : __builtin_unreachable();         \
    }

INLINE vint dot_floats(vint sum, vint weights, vint inputs, int word) {
    BY_WORD("fmla %0.4s, %1.4s, %2.s")
    return sum;
}

INLINE vint dot_bytes(vint sum, vint weights, vint inputs, int word) {
    BY_WORD("sdot %0.4s, %1.16b, %2.4b")
    return sum;
}

#endif
