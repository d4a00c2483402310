#include "cpu/tiers/neon.h"

#include "cpu/shuffle/kernels/table.h"
