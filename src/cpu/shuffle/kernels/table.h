// Compiles the shuffles with the including file's vectors, as the table SHUFFLE_KERNELS.
#include "cpu/shuffle/kernels/shuffles.h"
#include "cpu/shuffle/kernels/transpose.h"

const struct shuffle_kernels SHUFFLE_KERNELS = {
    .shuffles = SHUFFLES,
    .gather_inputs = gather_inputs,
    .transpose_tile = transpose_tile,
};
