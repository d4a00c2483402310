#include "cpu/tiers/avx512.h"

#include "cpu/quantize/kernels/table.h"
