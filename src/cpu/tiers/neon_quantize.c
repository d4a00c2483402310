#include "cpu/tiers/neon.h"

#include "cpu/quantize/kernels/table.h"
