// Where each of ggml's types keeps the entries of each plane within a block.
#ifndef NIB_LAYOUTS_GGML_TYPES_H
#define NIB_LAYOUTS_GGML_TYPES_H

#include <nibblas/ggml.h>

// Some bits of `count` entries, from entry `first` on. They lie in runs of `span` bytes from byte
// `at`: a run holds `span` entries from bit `bit` of each byte, the next `span` above those, and so
// on until its bytes are full.
//
// Codes and high bits have one field, and go by the element. Other planes go by the byte, and a
// field lands at bit `shift` of it.
struct field {
    nib_plane_role role;
    int first, count, at, span, bits, bit, shift;
};

enum { MOST_FIELDS = 10 };

struct block_type {
    nib_ggml_type type;
    struct field fields[MOST_FIELDS];
    uint64_t biases[NIB_PLANE_ROLES]; // what a plane adds to each of every 8 bytes, modulo 256
};

// The rows below leave out what is zero.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

// clang-format off
#define FIELD(role, ...) {NIB_PLANE_##role, __VA_ARGS__}
#define BYTES(role, count, at) FIELD(role, 0, count, at, count, 8)

// Eight sub-scales and eight minimums of 6 bits, in 12 bytes. The last four of each keep their top
// two bits above the first four.
#define SIX_BIT_PAIRS(at)                                                                          \
    FIELD(SUB_SCALES, 0, 4, at,     4, 6),       FIELD(MINIMUMS, 0, 4, at + 4, 4, 6),              \
    FIELD(SUB_SCALES, 4, 4, at + 8, 4, 4),       FIELD(MINIMUMS, 4, 4, at + 8, 4, 4, 4),           \
    FIELD(SUB_SCALES, 4, 4, at,     4, 2, 6, 4), FIELD(MINIMUMS, 4, 4, at + 4, 4, 2, 6, 4)

// ggml subtracts the minimums that an offset adds. Its 8-bit codes are signed, and its 6-bit
// sub-scales are offset binary.
#define NEGATED_OFFSET    [NIB_PLANE_ZEROS] = 0x8000
#define UNSIGNED_CODES    [NIB_PLANE_CODES] = 0x8080808080808080
#define SIGNED_SUB_SCALES [NIB_PLANE_SUB_SCALES] = 0xE0E0E0E0E0E0E0E0

static const struct block_type BLOCK_TYPES[] = {
    [0]  = {{"F32", "f32", 1, 4}},
    [1]  = {{"F16", "f16", 1, 2}},
    [30] = {{"BF16", "bf16", 1, 2}},
    [2]  = {{"Q4_0", "q4_0", 32, 18}, {BYTES(SCALES, 2, 0), FIELD(CODES, 0, 32, 2, 16, 4)}},
    [3]  = {{"Q4_1", "q4_1", 32, 20},
            {BYTES(SCALES, 2, 0), BYTES(ZEROS, 2, 2), FIELD(CODES, 0, 32, 4, 16, 4)}},
    [6]  = {{"Q5_0", "q5_0", 32, 22},
            {BYTES(SCALES, 2, 0), FIELD(HIGH_BITS, 0, 32, 2, 1, 1), FIELD(CODES, 0, 32, 6, 16, 4)}},
    [7]  = {{"Q5_1", "q5_1", 32, 24},
            {BYTES(SCALES, 2, 0), BYTES(ZEROS, 2, 2), FIELD(HIGH_BITS, 0, 32, 4, 1, 1),
             FIELD(CODES, 0, 32, 8, 16, 4)}},
    [8]  = {{"Q8_0", "q8_0", 32, 34},
            {BYTES(SCALES, 2, 0), FIELD(CODES, 0, 32, 2, 1, 8)},
            {UNSIGNED_CODES}},
    [10] = {{"Q2_K", "q2_k", 256, 84},
            {FIELD(SUB_SCALES, 0, 16, 0, 16, 4), FIELD(MINIMUMS, 0, 16, 0, 16, 4, 4),
             FIELD(CODES, 0, 256, 16, 32, 2), BYTES(SCALES, 2, 80), BYTES(ZEROS, 2, 82)},
            {NEGATED_OFFSET}},
    [11] = {{"Q3_K", "q3_k", 256, 110},
            {FIELD(HIGH_BITS, 0, 256, 0, 32, 1), FIELD(CODES, 0, 256, 32, 32, 2),
             FIELD(SUB_SCALES, 0, 16, 96, 8, 4), FIELD(SUB_SCALES, 0, 16, 104, 4, 2, 0, 4),
             BYTES(SCALES, 2, 108)},
            {SIGNED_SUB_SCALES}},
    [12] = {{"Q4_K", "q4_k", 256, 144},
            {BYTES(SCALES, 2, 0), BYTES(ZEROS, 2, 2), SIX_BIT_PAIRS(4),
             FIELD(CODES, 0, 256, 16, 32, 4)},
            {NEGATED_OFFSET}},
    [13] = {{"Q5_K", "q5_k", 256, 176},
            {BYTES(SCALES, 2, 0), BYTES(ZEROS, 2, 2), SIX_BIT_PAIRS(4),
             FIELD(HIGH_BITS, 0, 256, 16, 32, 1), FIELD(CODES, 0, 256, 48, 32, 4)},
            {NEGATED_OFFSET}},
    [14] = {{"Q6_K", "q6_k", 256, 210},
            {FIELD(CODES, 0, 256, 0, 64, 4), FIELD(HIGH_BITS, 0, 256, 128, 32, 2),
             BYTES(SUB_SCALES, 16, 192), BYTES(SCALES, 2, 208)}},
    [20] = {{"IQ4_NL", "iq4_nl", 32, 18}, {BYTES(SCALES, 2, 0), FIELD(CODES, 0, 32, 2, 16, 4)}},
    [23] = {{"IQ4_XS", "iq4_xs", 256, 136},
            {BYTES(SCALES, 2, 0), FIELD(SUB_SCALES, 0, 8, 2, 1, 2, 0, 4),
             FIELD(SUB_SCALES, 0, 8, 4, 1, 4), FIELD(CODES, 0, 256, 8, 16, 4)},
            {SIGNED_SUB_SCALES}},
    [39] = {{"MXFP4", "mxfp4", 32, 17}, {BYTES(SCALES, 1, 0), FIELD(CODES, 0, 32, 1, 16, 4)}},
    [40] = {{"NVFP4", "nvfp4", 64, 36}, {BYTES(SCALES, 4, 0), FIELD(CODES, 0, 64, 4, 8, 4)}},

    [9]  = {{"Q8_1", NULL, 32, 36}},      [15] = {{"Q8_K", NULL, 256, 292}},
    [16] = {{"IQ2_XXS", NULL, 256, 66}},  [17] = {{"IQ2_XS", NULL, 256, 74}},
    [18] = {{"IQ3_XXS", NULL, 256, 98}},  [19] = {{"IQ1_S", NULL, 256, 50}},
    [21] = {{"IQ3_S", NULL, 256, 110}},   [22] = {{"IQ2_S", NULL, 256, 82}},
    [24] = {{"I8", NULL, 1, 1}},          [25] = {{"I16", NULL, 1, 2}},
    [26] = {{"I32", NULL, 1, 4}},         [27] = {{"I64", NULL, 1, 8}},
    [28] = {{"F64", NULL, 1, 8}},         [29] = {{"IQ1_M", NULL, 256, 56}},
    [34] = {{"TQ1_0", NULL, 256, 54}},    [35] = {{"TQ2_0", NULL, 256, 66}},
    [41] = {{"Q1_0", NULL, 128, 18}},     [42] = {{"Q2_0", NULL, 64, 18}},
    [43] = {{"F8_E4M3", NULL, 1, 1}},
};

// The types that have a format.
#define EACH_BLOCK_TYPE(X)                                                                         \
    X(0) X(1) X(2) X(3) X(6) X(7) X(8) X(10) X(11) X(12) X(13) X(14) X(20) X(23) X(30) X(39) X(40)
// clang-format on

#undef FIELD
#undef BYTES
#undef SIX_BIT_PAIRS
#undef NEGATED_OFFSET
#undef UNSIGNED_CODES
#undef SIGNED_SUB_SCALES

#endif
