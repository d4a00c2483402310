#include "cpu/tiers/avx512.h"

#include "cpu/shuffle/kernels/table.h"
