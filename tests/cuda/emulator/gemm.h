// Stands in for cuBLASLt, and holds its caller to what device.h asks.
#ifndef TESTS_CUDA_EMULATOR_GEMM_H
#define TESTS_CUDA_EMULATOR_GEMM_H

#include "cuda/common/device.h"

namespace emulator {

void run_gemm(const gemm &problem);

} // namespace emulator

#endif
