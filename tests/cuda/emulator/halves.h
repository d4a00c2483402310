// f16 and bf16, from their definitions.
#ifndef TESTS_CUDA_EMULATOR_HALVES_H
#define TESTS_CUDA_EMULATOR_HALVES_H

#include "threads.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace emulator {

inline void require_half(nib_dtype dtype) {
    if (dtype != NIB_F16 && dtype != NIB_BF16) fault("dtype %d is not f16 or bf16", int(dtype));
}

inline float widen(nib_dtype dtype, uint16_t bits) {
    if (dtype == NIB_BF16) return std::bit_cast<float>(uint32_t(bits) << 16);
    uint32_t moved = (bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13;
    auto scaled = std::bit_cast<uint32_t>(std::bit_cast<float>(moved) * 0x1p112f);
    return std::bit_cast<float>(scaled | ((bits & 0x7C00) == 0x7C00 ? 0x7F800000 : 0));
}

// To nearest, with ties to even. Every NaN becomes the one that a card gives.
inline uint16_t narrow(nib_dtype dtype, double value) {
    if (std::isnan(value)) return 0x7FFF;
    int mantissa = dtype == NIB_F16 ? 10 : 7, least = dtype == NIB_F16 ? -14 : -126;
    auto bits = std::bit_cast<uint64_t>(value);
    int exponent = std::max(int(bits >> 52 & 0x7FF) - 1023, least);
    uint64_t code = 0x8000 - (1 << mantissa);
    if (exponent <= 1 - least) {
        // The sum's last place is the result's, so the addition does the rounding.
        auto shifter = std::bit_cast<double>(uint64_t(exponent - mantissa + 52 + 1023) << 52);
        code = (uint64_t(exponent - least) << mantissa) +
               (std::bit_cast<uint64_t>(std::abs(value) + shifter) & 0xFFFF);
    }
    return uint16_t(bits >> 63 << 15 | code);
}

inline uint16_t fused_multiply_add(nib_dtype dtype, uint16_t a, uint16_t b, uint16_t c) {
    double product = double(widen(dtype, a)) * widen(dtype, b), addend = widen(dtype, c);
    double sum = product + addend, share = sum - product;
    double lost = (product - (sum - share)) + (addend - share);
    // An inexact sum must not pass for a tie.
    if (std::isfinite(sum) && lost != 0 && std::bit_cast<uint64_t>(sum) % 2 == 0)
        sum = std::nextafter(sum, lost * INFINITY);
    return narrow(dtype, sum);
}

} // namespace emulator

#endif
