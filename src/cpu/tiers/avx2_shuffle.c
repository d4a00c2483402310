#include "cpu/tiers/avx2.h"

#include "cpu/shuffle/kernels/table.h"
