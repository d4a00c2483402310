// What is known of each element. The code for each kind is in format/elements.
#ifndef NIB_FORMAT_ELEMENT_H
#define NIB_FORMAT_ELEMENT_H

#include "format/anywhere.h"

#include <nibblas/nibblas.h>

enum { ELEMENTS = NIB_ELEMENT_BNB_FP4 + 1 };

struct element {
    nib_entry entry;
    int bits;
    bool has_codebook; // see format/elements/codebook.h
};

FOLDABLE struct element element_row(nib_entry entry, int bits, bool has_codebook) {
    struct element row = {entry, bits, has_codebook};
    return row;
}

FOLDABLE struct element element_of(int element) {
    switch (element) {
    case NIB_ELEMENT_E2M1: return element_row(NIB_ENTRY_E2M1, 4, true);
    case NIB_ELEMENT_INT4: return element_row(NIB_ENTRY_UNSIGNED, 4, false);
    case NIB_ELEMENT_INT8: return element_row(NIB_ENTRY_UNSIGNED, 8, false);
    case NIB_ELEMENT_E4M3: return element_row(NIB_ENTRY_E4M3, 8, false);
    case NIB_ELEMENT_BF16: return element_row(NIB_ENTRY_BF16, 16, false);
    case NIB_ELEMENT_F16: return element_row(NIB_ENTRY_F16, 16, false);
    case NIB_ELEMENT_INT2: return element_row(NIB_ENTRY_UNSIGNED, 2, false);
    case NIB_ELEMENT_INT3: return element_row(NIB_ENTRY_UNSIGNED, 3, false);
    case NIB_ELEMENT_INT5: return element_row(NIB_ENTRY_UNSIGNED, 5, false);
    case NIB_ELEMENT_INT6: return element_row(NIB_ENTRY_UNSIGNED, 6, false);
    case NIB_ELEMENT_IQ4: return element_row(NIB_ENTRY_IQ4, 4, true);
    case NIB_ELEMENT_F32: return element_row(NIB_ENTRY_F32, 32, false);
    case NIB_ELEMENT_NF4: return element_row(NIB_ENTRY_NF4, 4, false);
    case NIB_ELEMENT_BNB_FP4: return element_row(NIB_ENTRY_BNB_FP4, 4, false);
    default: return element_row(NIB_ENTRY_NONE, 0, false);
    }
}

FOLDABLE int element_bits(int element) { return element_of(element).bits; }
FOLDABLE bool is_integer(int element) { return element_of(element).entry == NIB_ENTRY_UNSIGNED; }
FOLDABLE bool has_codebook(int element) { return element_of(element).has_codebook; }

// See format/elements/table.h.
FOLDABLE bool is_table_entry(nib_entry entry) {
    return entry == NIB_ENTRY_NF4 || entry == NIB_ENTRY_BNB_FP4;
}
FOLDABLE bool has_table(int element) { return is_table_entry(element_of(element).entry); }

// An element's bits in the plane of codes, which are a power of two, and in that of high bits.
FOLDABLE int low_bits_of(int element) {
    int bits = element_bits(element);
    return bits >= 8 ? bits : bits >= 4 ? 4 : bits & 2;
}

FOLDABLE int high_bits_of(int element) { return element_bits(element) - low_bits_of(element); }

// Whether it is a float of 16 or 32 bits, which takes no scale.
FOLDABLE bool is_plain_float(int element) { return element_bits(element) >= 16; }

FOLDABLE bool is_f16(int element) { return element_of(element).entry == NIB_ENTRY_F16; }
FOLDABLE bool is_bf16(int element) { return element_of(element).entry == NIB_ENTRY_BF16; }

FOLDABLE nib_dtype element_dtype(int element) {
    return element == NIB_ELEMENT_F32 ? NIB_F32 : is_f16(element) ? NIB_F16 : NIB_BF16;
}

#endif
