// Compiles the quantizers with the including file's vectors, as the table QUANTIZE_KERNELS.
#include "cpu/quantize/kernels/dequantize.h"
#include "cpu/quantize/kernels/floats.h"
#include "cpu/quantize/kernels/quantize.h"

const struct quantize_kernels QUANTIZE_KERNELS = {
    .quantize_rows = quantize_rows,
    .dequantize_row = dequantize_row,
    .largest_magnitude = largest_magnitude,
    .global_scale_for = nvfp4_global_scale,
    .convert = convert,
};
