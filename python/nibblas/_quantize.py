"""From floats to a quantized weight."""

import numpy as np

from . import _core
from ._arrays import FLOATS, DTypeName, Values, detached, empty, float_dtype, floats, matrix
from ._devices import call
from ._formats import describe
from ._planes import View, plane_shapes, take_global_scale
from ._quantized import Quantized, stack_shape
from ._scalars import integer

_BYTE, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


def quantize(
    weights: Values,
    format: str,
    *,
    rounding: str | int | None = None,
    scale_dtype: DTypeName = None,
    global_scale: Values | None = None,
) -> Quantized:
    """Quantize a weight [N, K], or a stack of experts [E, N, K].

    Args:
        weights: float32, float16 or bfloat16. The result's arrays are of the same kind, on the
            same device. A parameter is read as it stands, since codes have no gradient.
        format: A name such as "mxfp4" or "int4-g128"; see `formats`.
        rounding: How a block's scale is chosen; by default, the format's usual rule. "search"
            takes the least squared error. The MX formats also have "floor", "rceil" (their
            default), "even" and "ceil", for which AITER's `round_mode`, 0 to 3, may stand.
        scale_dtype: The dtype of float scales and offsets. By default that of `weights` for
            integer formats, and float32 for FP8.
        global_scale: NVFP4's multiplier, a scalar or [E]. By default it is computed.
    """
    source = floats("weights", detached(weights))
    kind = describe(format)
    if rounding is not None and not isinstance(rounding, str):
        rounding = integer("rounding", rounding, bits=32)

    if kind.scale != _core.SCALE_FLOAT:
        if scale_dtype is not None:
            raise ValueError(f"scale_dtype is {scale_dtype!r}, but {format!r} has no float scales")
        scale_dtype = _BYTE
    elif scale_dtype is None:
        scale_dtype = _FLOAT32 if kind.element == _core.ELEMENT_E4M3 else source.dtype
    else:
        scale_dtype = float_dtype("scale_dtype", scale_dtype)

    view = View(format, stack_shape(source.shape), scale_dtype=FLOATS.get(scale_dtype, _core.F32))
    experts = view.shape[0]
    if global_scale is not None and not kind.has_global_scale:
        raise ValueError(f"format {format!r} takes no global_scale")
    given = None if global_scale is None else take_global_scale(global_scale, experts, source)

    code_shape, block_shape = plane_shapes(view)
    zero_dtype = {_core.ZERO_POINT: _BYTE, _core.ZERO_OFFSET: scale_dtype}.get(kind.zero)
    view = view._replace(
        codes=empty(source, code_shape, _BYTE),
        scales=None if kind.scale == _core.SCALE_NONE else empty(source, block_shape, scale_dtype),
        zeros=None if zero_dtype is None else empty(source, block_shape, zero_dtype),
        global_scale=empty(source, (experts,), _FLOAT32) if kind.has_global_scale else None,
    )
    call(source.device, _core.quantize, matrix(source), view, rounding, given)
    return Quantized._from_view(view, stacked=source.ndim == 3)
