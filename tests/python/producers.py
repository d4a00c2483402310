"""The rules by which other tools quantize, restated in NumPy. Nothing here calls the library."""

import numpy as np
from reference import E2M1, E4M3, spec, wide

MX_RULES = ["floor", "rceil", "even", "ceil"]  # in the order of AITER's round_mode


def per_block(reduce, values, block):
    for axis, length in zip((-2, -1), block, strict=True):
        values = reduce.reduceat(values, np.arange(0, values.shape[axis], length), axis=axis)
    return values


def per_element(plane, shape, block):
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    return plane[..., rows // block[0], columns // block[1]]


def aiter_mxfp4(weights, rule):
    """Unpacked codes and scale bytes, for finite weights."""
    weights = weights.astype(np.float32)
    amax = per_block(np.maximum, np.abs(weights), (1, 32)).view(np.int32)
    exponent, mantissa = amax >> 23, amax & 0x7FFFFF
    first_up = {"floor": 0x800000, "rceil": 0x400001, "even": 0x600000, "ceil": 1}[rule]
    raised = exponent + (mantissa >= first_up)
    scales = np.maximum(raised - 2, 0)
    if divisor := {"rceil": 6, "ceil": 4}.get(rule):
        vanishes = (amax > 0) & (amax.view(np.float32) / np.float32(divisor) == 0)
        scales = np.maximum(scales, ~vanishes)
    if rule == "even":
        scales[raised == 255] = 254  # the rounded maximum is infinite
    scaled = np.ldexp(weights, 127 - per_element(scales, weights.shape, (1, 32)))
    return np.clip(scaled, -6, 6).astype(E2M1).view(np.uint8), scales.astype(np.uint8)


def modelopt_fp8(weights, format, scale_dtype):
    """Codes and scales, for weights without an all-zero block."""
    block = spec(format).block
    weights = weights.astype(np.float32)
    scales = (per_block(np.maximum, np.abs(weights), block) / np.float32(448)).astype(scale_dtype)
    scaled = weights / per_element(scales.astype(np.float32), weights.shape, block)
    return np.clip(scaled, -448, 448).astype(E4M3).view(np.uint8), scales


def vllm_integers(weights, format, scale_dtype):
    """Unpacked codes, scales and zero points by the rule of `quantize_weights`."""
    bits, _, _, block, zero = spec(format)
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    working = weights.dtype if weights.dtype == scale_dtype else np.dtype(np.float32)

    def rounded(values, dtype=working):
        return np.asarray(values, np.float32).astype(dtype).astype(np.float32)

    weights = weights.astype(np.float32)
    high, low = per_block(np.maximum, weights, block), per_block(np.minimum, weights, block)
    if zero:
        high, low = np.maximum(high, 0), np.minimum(low, 0)  # vLLM omits this, and so clips
        scales = rounded(np.maximum(rounded(high - low), rounded(1e-5)) / top, scale_dtype)
        zeros = np.clip(np.rint(rounded(-low / scales)), 0, top)
    else:
        scales = rounded(np.maximum(abs(high) / (middle - 1), abs(low) / middle), scale_dtype)
        zeros = np.full_like(scales, middle)
    steps = np.rint(rounded(weights / per_element(scales, weights.shape, block)))
    codes = np.clip(steps + per_element(zeros, weights.shape, block), 0, top)
    return codes.astype(np.uint8), scales.astype(scale_dtype), zeros.astype(np.uint8)


def block_errors(weights, decoded, block):
    """Each block's squared error."""
    return per_block(np.add, (wide(weights) - decoded) ** 2, block)
