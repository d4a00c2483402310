#include "cpu/tiers/portable.h"

#include "cpu/shuffle/kernels/table.h"
