// What the x86 tiers' products share. It follows a header of vectors.
#ifndef NIB_CPU_TIERS_X86_MATMUL_H
#define NIB_CPU_TIERS_X86_MATMUL_H

#include "cpu/tiers/tier.h"

enum { INPUT_WORDS = 1, SIGNED_DOTS = false };

// Sums grow in assembly, which keeps each in its register. Given intrinsics, compilers regroup
// them, split them in two, or copy them about. Only tests that simulate the CPU take `meaning`.
#ifdef NIB_SIMULATED
#define ACCUMULATE(instruction, sum, a, b, meaning) (sum) = (vint)(meaning)
#else
#define ACCUMULATE(instruction, sum, a, b, meaning)                                                \
    __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

INLINE vint dot_floats(vint sum, vint weights, vint inputs, int word) {
    (void)word;
    ACCUMULATE("vfmadd231ps", sum, weights, inputs,
               fused(as_float(weights), as_float(inputs), as_float(sum)));
    return sum;
}

#if LANES == 8
// The fewer steps an element takes to decode, the more rows it takes to repay storing them.
INLINE bool widens(int source, enum form form, int64_t rows, bool zeros) {
    (void)form;
    int element = without_sub_blocks(source);
    bool plain_bytes = element == NIB_ELEMENT_INT8 && !zeros;
    return rows > (has_codebook(element) || has_table(element) || high_bits_of(element) ? 8
                   : plain_bytes                                                        ? 40
                                                                                        : 24);
}
#endif

#endif
