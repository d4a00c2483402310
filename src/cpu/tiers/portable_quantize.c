#include "cpu/tiers/portable.h"

#include "cpu/quantize/kernels/table.h"
