// The kernels that move entries without changing them.
#ifndef NIB_CPU_SHUFFLE_JOBS_H
#define NIB_CPU_SHUFFLE_JOBS_H

#include "cpu/shuffle/shuffle.h"
#include "cpu/shuffle/transpose.h"

struct shuffle_kernels {
    const struct shuffle *shuffles; // for layouts, from the shortest
    void (*gather_inputs)(int bits, uint8_t *to, const uint8_t *from, const int32_t *order,
                          int64_t inputs);
    void (*transpose_tile)(enum transposing kind, const struct tile_side *to,
                           const struct tile_side *from);
};

#endif
