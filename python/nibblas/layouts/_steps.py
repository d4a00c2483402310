"""The separate steps of preparing a layer for Marlin.

In these, `group` is how many inputs share a scale, or -1 for all of them.
"""

from typing import Any

import numpy as np

from .. import _core
from .._arrays import (
    FLOAT_DTYPES,
    FLOATS,
    Array,
    DType,
    DTypeName,
    Like,
    Values,
    alike,
    coefficients,
    detached,
    float_dtype,
    on_host,
    public,
)
from .._planes import fit
from .._scalars import integer
from ._grids import full_shape, take_extent, take_grid

_HALVES = {"f16": FLOAT_DTYPES[_core.F16], "bf16": FLOAT_DTYPES[_core.BF16]}


def half_dtype(name: str, dtype: DTypeName) -> DType:
    """Take Marlin's activation type, as "f16", "bf16" or a dtype."""
    found = (
        _HALVES[dtype] if isinstance(dtype, str) and dtype in _HALVES else float_dtype(name, dtype)
    )
    if found not in _HALVES.values():
        raise ValueError(f"{name} is {dtype!r}, but must be f16 or bf16")
    return found


def marlin_padded_shape(n: int, k: int, group: int = -1) -> tuple[int, int]:
    """Return the smallest (N, K) of whole tiles and groups that holds a weight."""
    return _core.marlin_padded_shape(integer("n", n), integer("k", k), integer("group", group))


def marlin_repacked_shape(codes: Values, bits: int) -> tuple[int, int]:
    """Return a weight's padded (N, K), from its repacked codes, which may be a meta tensor."""
    return _core.marlin_repacked_shape(take_extent("codes", codes), integer("bits", bits, bits=32))


def marlin_padded_intermediate(intermediate: int, group: int = -1) -> int:
    """Return the size that an MoE layer's intermediate axis is padded to."""
    sizes = integer("intermediate", intermediate), integer("group", group)
    return _core.marlin_padded_intermediate(*sizes)


def marlin_supports_dense(
    n: int, k: int, group: int = -1, *, whole_k: int | None = None, padding: bool = False
) -> bool:
    """Return whether vLLM gives a dense layer to Marlin. `whole_k` is K before sharding."""
    whole = 0 if whole_k is None else integer("whole_k", whole_k)
    sizes = integer("n", n), integer("k", k), whole, integer("group", group)
    return _core.marlin_supports_dense(*sizes, padding)


def marlin_supports_moe(
    hidden: int,
    intermediate: int,
    group: int = -1,
    *,
    padding: bool = False,
    weight_on_input: bool = False,
) -> bool:
    """Return whether vLLM gives an MoE layer to Marlin."""
    sizes = (
        integer("hidden", hidden),
        integer("intermediate", intermediate),
        integer("group", group),
    )
    return _core.marlin_supports_moe(*sizes, padding, weight_on_input)


def _recode_fp8(back: bool, scales: Values) -> Any:
    source = take_grid("scales", scales)
    dtype, copy = half_dtype("the dtype of scales", source.dtype), on_host(source).copy()
    _core.marlin_fp8_scales(back, copy, FLOATS[dtype])
    return public(alike(source, copy))


def marlin_encode_fp8_scales(scales: Like) -> Like:
    """Return FP8's float16 or bfloat16 scales with the exponent bias of that type folded in."""
    result: Like = _recode_fp8(False, scales)
    return result


def marlin_decode_fp8_scales(scales: Like) -> Like:
    """Undo `marlin_encode_fp8_scales`."""
    result: Like = _recode_fp8(True, scales)
    return result


def _recode_nvfp4(
    back: bool, scales: Values, global_scale: Values, dtype: DTypeName
) -> tuple[Any, Any]:
    source: Array = take_grid("scales", scales)
    given = on_host(coefficients("global_scale", detached(global_scale)))
    experts = full_shape(source.shape)[0]
    factors = np.array(fit("global_scale", given, (experts,)), np.float32)
    copy = on_host(source).copy()
    _core.marlin_nvfp4_scales(back, copy, factors, FLOATS[half_dtype("dtype", dtype)])
    factors = factors.reshape(given.shape if given.size == experts else experts)
    return public(alike(source, copy)), public(alike(source, factors))


def marlin_encode_nvfp4_scales(
    scales: Like, global_scale: Values, dtype: DTypeName
) -> tuple[Like, Like]:
    """Return NVFP4's scales in Marlin's encoding, and a global scale that makes up the difference.

    `dtype` is that of the activations: "f16", "bf16" or a dtype.
    """
    return _recode_nvfp4(False, scales, global_scale, dtype)


def marlin_decode_nvfp4_scales(
    scales: Like, global_scale: Values, dtype: DTypeName
) -> tuple[Like, Like]:
    """Undo `marlin_encode_nvfp4_scales`, up to a power of two that moves between the results."""
    return _recode_nvfp4(True, scales, global_scale, dtype)
