// Decodes a step of a panel whose codes and headers are in shared memory.
#ifndef NIB_CUDA_SM90_STEP_H
#define NIB_CUDA_SM90_STEP_H

#include "cuda/common/decode.h"
#include "cuda/sm90/job.h"

// The units that one reading of a header serves, if the format settles that, and otherwise 0.
template <typename format> INLINE constexpr int fixed_units() {
    if (format::SCALE == NIB_SCALE_NONE || format::SUB_SPAN) return STEP_UNITS;
    return format::SPAN;
}

// Whether the groups may change at this unit of a warp's steps.
template <typename format> INLINE bool begins_groups(const schedule &plan, int unit) {
    int units = fixed_units<format>() ? fixed_units<format>() : plan.header_units;
    return unit == 0 || (unit & (units - 1)) == 0;
}

// How many headers lie between those of unit `first`, which begins a step, and `later` units on.
template <typename format> INLINE int headers_between(const packed &weight, int first, int later) {
    if constexpr (format::SPAN != 0) return (int)((uint32_t)later / format::SPAN);
    return format::header_of(weight, first + later) - format::header_of(weight, first);
}

// `headers` begins with that of unit `first`.
template <typename format>
INLINE void read_staged_header(const packed &weight, const uint8_t *headers, int first, int later,
                               group_state groups[2]) {
    headers += headers_between<format>(weight, first, later) * format::header_bytes(weight);
    format::read_header(weight, headers, format::unit_in_header(weight, first + later), groups);
}

// Adds the sums of units that share their groups, and applies any scale that was not folded.
INLINE void add_scaled(float sums[4], const float unscaled[4], const group_state groups[2]) {
    UNROLLED_FOR (i, 4) sums[i] = fused(unscaled[i], groups[i / 2].scale, sums[i]);
}

#endif
