// The descriptor of every format. docs/internals/adding-a-format.md explains how to add one.
#ifndef NIB_FORMAT_DESCRIPTORS_H
#define NIB_FORMAT_DESCRIPTORS_H

#include "format/element.h"

// How a block's grid is chosen. Each has a file in format/rules.
enum rule_kind {
    RULE_NONE,
    RULE_MX,
    RULE_NVFP4,
    RULE_FP8,
    RULE_INTEGER,
    RULE_SUB_BLOCKS,
    RULE_FITTED,
    RULE_ABSMAX
};

// Whether it is one of the rules of GGUF's formats, which share format/rules/levels.h.
FOLDABLE bool is_fitted(enum rule_kind rule) {
    return rule == RULE_SUB_BLOCKS || rule == RULE_FITTED;
}

struct listed_plane {
    nib_plane_role role;
    nib_plane_format format;
};

// A name that ends in '-' is a family. The width of its blocks follows, as "g128" or "channel", and
// then any `ending`.
struct descriptor {
    const char *name, *ending;
    nib_element element;
    enum rule_kind rule;
    struct listed_plane planes[NIB_PLANE_ROLES]; // besides those that the element settles
};

// clang-format off
#define PLANE(role, entry, bits, rows, columns)                                                    \
    {NIB_PLANE_##role, {NIB_ENTRY_##entry, bits, rows, columns}}
#define NO_PLANE PLANE(CODES, NONE, 0, 0, 0)

// The three families of a width: symmetric, with zero points, and with offsets.
#define INTEGERS(bits)                                                                             \
    {"int" #bits "-",  "",        NIB_ELEMENT_INT##bits, RULE_INTEGER,                             \
     {PLANE(SCALES, FLOAT, 0, 1, 0)}},                                                             \
    {"uint" #bits "-", "",        NIB_ELEMENT_INT##bits, RULE_INTEGER,                             \
     {PLANE(SCALES, FLOAT, 0, 1, 0), PLANE(ZEROS, UNSIGNED, bits, 1, 0)}},                         \
    {"uint" #bits "-", "-offset", NIB_ELEMENT_INT##bits, RULE_INTEGER,                             \
     {PLANE(SCALES, FLOAT, 0, 1, 0), PLANE(ZEROS, FLOAT, 0, 1, 0)}}

// A table of floats in bitsandbytes' usual blocks, and its family.
#define TABLES(name, element)                                                                      \
    {name,     "", NIB_ELEMENT_##element, RULE_ABSMAX, {PLANE(SCALES, FLOAT, 0, 1, 64)}},          \
    {name "-", "", NIB_ELEMENT_##element, RULE_ABSMAX, {PLANE(SCALES, FLOAT, 0, 1, 0)}}

static FOLDABLE_DATA struct descriptor DESCRIPTORS[] = {
    {"mxfp4",       "",        NIB_ELEMENT_E2M1, RULE_MX,      {PLANE(SCALES, E8M0, 8, 1, 32)}},
    {"mxfp8",       "",        NIB_ELEMENT_E4M3, RULE_MX,      {PLANE(SCALES, E8M0, 8, 1, 32)}},
    {"nvfp4",       "",        NIB_ELEMENT_E2M1, RULE_NVFP4,   {PLANE(SCALES, E4M3, 8, 1, 16),
                                                                PLANE(GLOBAL_SCALE, F32, 32, 0, 0)}},
    {"fp8-tensor",  "",        NIB_ELEMENT_E4M3, RULE_FP8,     {PLANE(SCALES, FLOAT, 0, 0, 0)}},
    {"fp8-channel", "",        NIB_ELEMENT_E4M3, RULE_FP8,     {PLANE(SCALES, FLOAT, 0, 1, 0)}},
    {"fp8-block",   "",        NIB_ELEMENT_E4M3, RULE_FP8,     {PLANE(SCALES, FLOAT, 0, 128, 128)}},
    INTEGERS(4), INTEGERS(8),
    {"q4_0",        "",        NIB_ELEMENT_INT4, RULE_FITTED,  {PLANE(SCALES, F16, 16, 1, 32)}},
    {"q5_0",        "",        NIB_ELEMENT_INT5, RULE_FITTED,  {PLANE(SCALES, F16, 16, 1, 32)}},
    {"q8_0",        "",        NIB_ELEMENT_INT8, RULE_FITTED,  {PLANE(SCALES, F16, 16, 1, 32)}},
    {"iq4_nl",      "",        NIB_ELEMENT_IQ4,  RULE_FITTED,  {PLANE(SCALES, F16, 16, 1, 32)}},
    {"q4_1",        "",        NIB_ELEMENT_INT4, RULE_FITTED,  {PLANE(SCALES, F16, 16, 1, 32),
                                                                PLANE(ZEROS, F16, 16, 1, 32)}},
    {"q5_1",        "",        NIB_ELEMENT_INT5, RULE_FITTED,  {PLANE(SCALES, F16, 16, 1, 32),
                                                                PLANE(ZEROS, F16, 16, 1, 32)}},
    {"q2_k",        "",        NIB_ELEMENT_INT2, RULE_SUB_BLOCKS,
                                                               {PLANE(SCALES, F16, 16, 1, 256),
                                                                PLANE(ZEROS, F16, 16, 1, 256),
                                                                PLANE(SUB_SCALES, UNSIGNED, 4, 1, 16),
                                                                PLANE(MINIMUMS, UNSIGNED, 4, 1, 16)}},
    {"q4_k",        "",        NIB_ELEMENT_INT4, RULE_SUB_BLOCKS,
                                                               {PLANE(SCALES, F16, 16, 1, 256),
                                                                PLANE(ZEROS, F16, 16, 1, 256),
                                                                PLANE(SUB_SCALES, UNSIGNED, 6, 1, 32),
                                                                PLANE(MINIMUMS, UNSIGNED, 6, 1, 32)}},
    {"q5_k",        "",        NIB_ELEMENT_INT5, RULE_SUB_BLOCKS,
                                                               {PLANE(SCALES, F16, 16, 1, 256),
                                                                PLANE(ZEROS, F16, 16, 1, 256),
                                                                PLANE(SUB_SCALES, UNSIGNED, 6, 1, 32),
                                                                PLANE(MINIMUMS, UNSIGNED, 6, 1, 32)}},
    {"q3_k",        "",        NIB_ELEMENT_INT3, RULE_SUB_BLOCKS,
                                                               {PLANE(SCALES, F16, 16, 1, 256),
                                                                PLANE(SUB_SCALES, SIGNED, 6, 1, 16)}},
    {"q6_k",        "",        NIB_ELEMENT_INT6, RULE_SUB_BLOCKS,
                                                               {PLANE(SCALES, F16, 16, 1, 256),
                                                                PLANE(SUB_SCALES, SIGNED, 8, 1, 16)}},
    {"iq4_xs",      "",        NIB_ELEMENT_IQ4,  RULE_SUB_BLOCKS,
                                                               {PLANE(SCALES, F16, 16, 1, 256),
                                                                PLANE(SUB_SCALES, SIGNED, 6, 1, 32)}},
    INTEGERS(2), INTEGERS(3), INTEGERS(5), INTEGERS(6),
    TABLES("nf4", NF4), TABLES("bnb-fp4", BNB_FP4),
    {"bf16",        "",        NIB_ELEMENT_BF16, RULE_NONE,    {NO_PLANE}},
    {"f16",         "",        NIB_ELEMENT_F16,  RULE_NONE,    {NO_PLANE}},
    {"f32",         "",        NIB_ELEMENT_F32,  RULE_NONE,    {NO_PLANE}},
};

// What nib_format_at lists, and so what `nibblas check` and the tests run.
#define COMMON_FORMATS "mxfp4", "nvfp4", "int4-g32", "int4-g128", "int4-channel", "uint4-g32",     \
    "uint4-g128", "uint4-g64-offset", "mxfp8", "fp8-tensor", "fp8-channel", "fp8-block",           \
    "int8-g32", "int8-g128", "int8-channel", "uint8-g32", "uint8-g64-offset", "bf16", "f16",       \
    "f32", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",         \
    "iq4_nl", "iq4_xs", "nf4"
// clang-format on

#undef PLANE
#undef NO_PLANE
#undef INTEGERS
#undef TABLES

// A family's blocks are left as whole rows.
FOLDABLE nib_format format_of(struct descriptor descriptor) {
    struct element element = element_of(descriptor.element);
    nib_plane_format codes = {element.entry, low_bits_of(descriptor.element), 1, 1};
    nib_plane_format high_bits = {NIB_ENTRY_UNSIGNED, high_bits_of(descriptor.element), 1, 1};
    nib_format format = {
        descriptor.element, element.bits, NIB_SCALE_NONE, NIB_ZERO_NONE, 0, 0, false, {codes}};
    if (high_bits.bits) format.planes[NIB_PLANE_HIGH_BITS] = high_bits;
    for (const struct listed_plane *plane = descriptor.planes; plane->format.entry; plane++)
        format.planes[plane->role] = plane->format;

    nib_plane_format scales = format.planes[NIB_PLANE_SCALES];
    nib_entry zeros = format.planes[NIB_PLANE_ZEROS].entry;
    if (scales.entry == NIB_ENTRY_E8M0) format.scale = NIB_SCALE_E8M0;
    if (scales.entry == NIB_ENTRY_E4M3) format.scale = NIB_SCALE_E4M3;
    if (scales.entry == NIB_ENTRY_FLOAT) format.scale = NIB_SCALE_FLOAT;
    if (scales.entry == NIB_ENTRY_F16) format.scale = NIB_SCALE_F16;
    if (zeros) format.zero = zeros == NIB_ENTRY_UNSIGNED ? NIB_ZERO_POINT : NIB_ZERO_OFFSET;
    format.block_rows = scales.block_rows;
    format.block_columns = scales.block_columns;
    format.has_global_scale = format.planes[NIB_PLANE_GLOBAL_SCALE].entry != NIB_ENTRY_NONE;
    return format;
}

#endif
