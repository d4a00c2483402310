// Elements that index a table of 16 values. The CPU multiplies them as the bytes of that table.
#ifndef NIB_FORMAT_ELEMENTS_CODEBOOK_H
#define NIB_FORMAT_ELEMENTS_CODEBOOK_H

#include "format/elements/iq4.h"

// Code q stands for (bytes[q] - middle) * worth.
struct codebook {
    const uint8_t *bytes;
    int32_t middle;
    float worth;
};

// Of an element that has_codebook().
INLINE struct codebook codebook_of(int element) {
    static const uint8_t E2M1_BYTES[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                           12, 11, 10, 9,  8,  6,  4,  0};
    static const uint8_t IQ4[16] = {IQ4_BYTES};
    static const struct codebook CODEBOOKS[] = {
        [NIB_ELEMENT_E2M1] = {E2M1_BYTES, 12, 0.5f},
        [NIB_ELEMENT_IQ4] = {IQ4, IQ4_MIDDLE, 1},
    };
    return CODEBOOKS[element];
}

#endif
