#include "cpu/tiers/avx2.h"

#include "cpu/quantize/kernels/table.h"
