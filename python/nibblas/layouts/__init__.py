"""The layouts that other libraries' kernels read: Marlin, AITER and NVIDIA's scale swizzle.

Arrays are NumPy's or torch's, and a result is of the same kind and on the same device. `arrange`,
`restore` and the quantizers run on a tensor's GPU; the rest go through the CPU.
"""

from ._grids import LAYOUTS, arrange, pad, restore
from ._marlin import Linear, MarlinLinear, from_marlin, from_marlin_moe, to_marlin, to_marlin_moe
from ._quantizers import Arranged, aiter_quantize, quantize_arranged
from ._steps import (
    marlin_decode_fp8_scales,
    marlin_decode_nvfp4_scales,
    marlin_encode_fp8_scales,
    marlin_encode_nvfp4_scales,
    marlin_padded_intermediate,
    marlin_padded_shape,
    marlin_repacked_shape,
    marlin_supports_dense,
    marlin_supports_moe,
)

__all__ = [
    "LAYOUTS",
    "Arranged",
    "Linear",
    "MarlinLinear",
    "aiter_quantize",
    "arrange",
    "from_marlin",
    "from_marlin_moe",
    "marlin_decode_fp8_scales",
    "marlin_decode_nvfp4_scales",
    "marlin_encode_fp8_scales",
    "marlin_encode_nvfp4_scales",
    "marlin_padded_intermediate",
    "marlin_padded_shape",
    "marlin_repacked_shape",
    "marlin_supports_dense",
    "marlin_supports_moe",
    "pad",
    "quantize_arranged",
    "restore",
    "to_marlin",
    "to_marlin_moe",
]
