"""From floats to a quantized weight."""

import numpy as np

from . import _core
from ._arrays import (
    FLOATS,
    Array,
    DTypeName,
    Matrix,
    Values,
    beside,
    coefficients,
    compact,
    detached,
    float_dtype,
    floats,
    matrix,
)
from ._devices import call
from ._formats import describe
from ._planes import View, take_global_scale, with_new_planes
from ._quantized import Quantized, stack_shape
from ._scalars import integer


def quantize(
    weights: Values,
    format: str,
    *,
    rounding: str | int | None = None,
    scale_dtype: DTypeName = None,
    global_scale: Values | None = None,
    importance: Values | None = None,
    hessian: Values | None = None,
) -> Quantized:
    """Quantize a weight [N, K], or a stack of experts [E, N, K].

    Args:
        weights: float32, float16 or bfloat16. The result's arrays are of the same kind, on the
            same device. A parameter is read as it stands, since codes have no gradient.
        format: A name such as "mxfp4" or "int4-g128"; see `formats`.
        rounding: How a block's scale is chosen; by default, the format's usual rule. "search"
            tries several for less error. The MX formats also have "floor", "rceil" (their
            default), "even" and "ceil", for which AITER's `round_mode`, 0 to 3, may stand.
        scale_dtype: The dtype of float scales and offsets. By default that of `weights` for
            integer formats, and float32 for FP8 and NF4.
        global_scale: NVFP4's multiplier, a scalar or [E]. By default it is computed.
        importance: What each input's squared error counts for, such as `(x * x).sum(0)` over
            samples of the layer's inputs: [K], or [E, K]. Scales are then searched for.
        hessian: `x.T @ x` of such samples, undamped: [K, K], or [E, K, K]. It takes the place of
            `importance`, and each rounding error is made up for in other inputs, as in GPTQ.
            Both work on the CPU only.
    """
    source = floats("weights", detached(weights))
    kind = describe(format)
    if kind.scale != _core.SCALE_FLOAT:
        if scale_dtype is not None:
            reason = "fixes that of its scales" if kind.scale else "has no scales"
            raise ValueError(f"scale_dtype is {scale_dtype!r}, but {format!r} {reason}")
        scale_dtype = np.float32
    elif scale_dtype is None:
        scale_dtype = source.dtype if kind.is_integer else np.float32

    scales = FLOATS[float_dtype("scale_dtype", scale_dtype)]
    view = View(format, stack_shape(source.shape), scale_dtype=scales)
    given = take_given_scale(global_scale, view, source)
    statistics = (
        _take_statistics("importance", importance, 1, source),
        _take_statistics("hessian", hessian, 2, source),
    )
    view = with_new_planes(view, like=source)
    rule = take_rounding(rounding)
    call(source.device, _core.quantize, matrix(source), view, rule, given, *statistics)
    return Quantized._from_view(view, stacked=source.ndim == 3)


def _take_statistics(name: str, values: Values | None, axes: int, weights: Array) -> Matrix | None:
    if values is None:
        return None
    array = beside(weights, values, coefficients(name, detached(values)))
    shared = (weights.shape[-1],) * axes
    own = (*weights.shape[:-2], *shared)
    if tuple(array.shape) not in (shared, own):
        expected = f"{shared}" if shared == own else f"{shared} or {own}"
        raise ValueError(f"{name} has shape {array.shape}, but must have {expected}")
    return matrix(compact(array, np.float32))


def take_rounding(rounding: str | int | None) -> str | int | None:
    is_name = rounding is None or isinstance(rounding, str)
    return rounding if is_name else integer("rounding", rounding, bits=32)


def take_given_scale(global_scale: Values | None, view: View, weights: Array) -> Array | None:
    if global_scale is None:
        return None
    if not describe(view.format).has_global_scale:
        raise ValueError(f"format {view.format!r} takes no global_scale")
    return take_global_scale(global_scale, view.shape[0], weights)
