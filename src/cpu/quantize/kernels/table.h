// Compiles the quantizers with the including file's vectors, as the table QUANTIZE_KERNELS.
#include "cpu/quantize/kernels/along.h"
#include "cpu/quantize/kernels/calibrated.h"
#include "cpu/quantize/kernels/dequantize.h"
#include "cpu/quantize/kernels/floats.h"
#include "cpu/quantize/kernels/quantize.h"

const struct quantize_kernels QUANTIZE_KERNELS = {
    .quantize_rows = quantize_rows,
    .quantize_along = quantize_along,
    .dequantize_rows = dequantize_rows,
    .quantize_slab = quantize_slab,
    .slab_scratch = slab_scratch,
    .factor_square = factor_square,
    .largest_magnitude = largest_magnitude,
    .global_scale_for = nvfp4_global_scale,
    .convert = convert,
};
