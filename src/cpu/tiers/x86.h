// What the x86 tiers share.
#ifndef NIB_CPU_TIERS_X86_H
#define NIB_CPU_TIERS_X86_H

#include "cpu/kernels/vectors.h"

#include <immintrin.h>

enum { INPUT_WORDS = 1, SIGNED_DOTS = false };

// Sums grow in assembly, which keeps each in its register. Given intrinsics, compilers regroup
// them, split them in two, or copy them about. Only tests that simulate the CPU take `meaning`.
#ifdef NIB_SIMULATED
#define ACCUMULATE(instruction, sum, a, b, meaning) (sum) = (vint)(meaning)
#else
#define ACCUMULATE(instruction, sum, a, b, meaning)                                                \
    __asm__ volatile(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#endif

INLINE vfloat fused(vfloat a, vfloat b, vfloat c);

INLINE vint dot_floats(vint sum, vint weights, vint inputs, int word) {
    (void)word;
    ACCUMULATE("vfmadd231ps", sum, weights, inputs,
               fused(as_float(weights), as_float(inputs), as_float(sum)));
    return sum;
}

#endif
