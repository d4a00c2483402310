"""Whole layers, to and from the arrays that Marlin's kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _core
from .._arrays import (
    FLOAT_DTYPES,
    FLOATS,
    Array,
    DType,
    DTypeName,
    Shape,
    Values,
    alike,
    as_array,
    coefficients,
    compact,
    detached,
    matrix,
    on_host,
    public,
    wrong_dtype,
)
from .._devices import CPU
from .._planes import View, with_new_planes
from .._quantized import Quantized, require_quantized, stack_shape
from .._scalars import integer, integers, text
from ._steps import half_dtype


@dataclass(slots=True)
class MarlinLinear:
    """A weight and its bias as Marlin reads them, padded to Np by Kp, in vLLM's shapes.

    In an MoE layer, each array has E in front, and `global_scale` is [E]. P is 32 / bits.

    Attributes:
        format: The weight's format.
        shape: (N, K) or (E, N, K), before padding.
        dtype: "f16" or "bf16": that of the activations, the bias and float scales.
        codes: int32 [Kp / 16, 16 Np / P].
        scales: [groups, Np].
        zeros: int32 [groups, Np / P].
        bias: [Np].
        global_scale: float32 [1].
        g_idx, perm: int32 [K]: under act-order, the sorted groups and their inputs.
        interleaved: In gate_up, whether gate and up rows alternate.
        row_origin: A shard's first row, which places the blocks of "fp8-block".
    """

    format: str
    shape: Shape
    dtype: str
    codes: Any
    scales: Any
    zeros: Any = None
    bias: Any = None
    global_scale: Any = None
    g_idx: Any = None
    perm: Any = None
    interleaved: bool = False
    row_origin: int = 0


class Linear(NamedTuple):
    """A weight for `nibblas.pack`, and its bias or None."""

    weight: Quantized
    bias: Any


_BYTE, _WORD, _FLOAT = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.float32)

# A nib_marlin_linear's arrays in order: the dtype, where it is fixed, and the axes after E.
_ARRAYS: dict[str, tuple[DType | None, int]] = {
    "codes": (_WORD, 2),
    "scales": (None, 2),
    "zeros": (_WORD, 2),
    "bias": (None, 1),
    "global_scale": (_FLOAT, 0),
    "g_idx": (_WORD, 1),
    "perm": (_WORD, 1),
}


def _dtype_of(name: str, entry_bytes: int, half: DType) -> DType:
    fixed, _ = _ARRAYS[name]
    return fixed if fixed is not None else _BYTE if entry_bytes == 1 else half


def _new_grids(head: tuple[Any, ...], extents: Sequence[Any]) -> tuple[NDArray[Any] | None, ...]:
    half = FLOAT_DTYPES[head[3]]
    return tuple(
        extent and np.empty(extent[0], _dtype_of(name, extent[1], half))
        for name, extent in zip(_ARRAYS, extents, strict=True)
    )


def _as_marlin(weight: Quantized, fields: tuple[Any, ...]) -> MarlinLinear:
    format, _, _, dtype, interleaved, row_origin, grids = fields
    arrays = {}
    for (name, (_, axes)), grid in zip(_ARRAYS.items(), grids, strict=True):
        if grid is not None:
            shape = (*weight.shape[:-2], *grid.shape[3 - axes :]) or (1,)
            arrays[name] = public(alike(weight._view.sample, grid.reshape(shape)))
    half = "f16" if dtype == _core.F16 else "bf16"
    return MarlinLinear(
        format, weight.shape, half, **arrays, interleaved=interleaved, row_origin=row_origin
    )


def _prepare(
    linears: Sequence[tuple[Quantized, Values | None]], dtype: DTypeName, interleaved: bool
) -> list[MarlinLinear]:
    plain = tuple(
        (
            require_quantized("to_marlin", weight)._view.to(CPU),
            None if bias is None else matrix(on_host(coefficients("bias", detached(bias), axes=1))),
        )
        for weight, bias in linears
    )
    options = _core.F32 if dtype is None else FLOATS[half_dtype("dtype", dtype)], interleaved
    shapes = _core.marlin_prepare(plain, (), *options)
    marlin = tuple((*head, _new_grids(head, extents)) for head, extents in shapes)
    _core.marlin_prepare(plain, marlin, *options)
    return [_as_marlin(weight, fields) for (weight, _), fields in zip(linears, marlin, strict=True)]


def to_marlin(
    weight: Quantized, bias: Values | None = None, *, dtype: DTypeName = None
) -> MarlinLinear:
    """Pad, repack, permute and re-encode a dense layer for Marlin.

    Float scales and the bias are rounded to `dtype`, that of the activations: "f16", "bf16" or a
    dtype. By default it is f16 if the scales are, and otherwise bf16.
    """
    return _prepare([(weight, bias)], dtype, interleaved=False)[0]


def to_marlin_moe(
    gate_up: Quantized,
    down: Quantized,
    *,
    gate_up_bias: Values | None = None,
    down_bias: Values | None = None,
    dtype: DTypeName = None,
    interleaved: bool = False,
) -> tuple[MarlinLinear, MarlinLinear]:
    """Do `to_marlin` for an MoE layer, whose weights and biases are as for `nibblas.moe`."""
    first, second = _prepare([(gate_up, gate_up_bias), (down, down_bias)], dtype, interleaved)
    return first, second


def _take_grid(linear: MarlinLinear, name: str, experts: int, half: DType) -> NDArray[Any] | None:
    values = getattr(linear, name)
    if values is None or 0 in (array := as_array(name, detached(values))).shape:
        return None  # vLLM gives an empty tensor for one that is absent
    dtype, axes = _dtype_of(name, array.itemsize, half), _ARRAYS[name][1]
    if array.dtype != dtype and array.itemsize > 1:
        raise wrong_dtype(name, array.dtype, str(dtype))
    grid = on_host(compact(array))
    last = (1, 1, *grid.shape[max(grid.ndim - axes, 0) :])[-2:]
    if grid.size != experts * last[0] * last[1]:
        raise ValueError(f"{name} has shape {grid.shape}, which does not suit {linear.shape}")
    return grid.reshape(experts, *last)


def _fields(linear: MarlinLinear) -> tuple[Any, ...]:
    if not isinstance(linear, MarlinLinear):
        raise ValueError(f"from_marlin takes a MarlinLinear, not {type(linear).__name__}")
    experts, rows, columns = stack_shape(integers("shape", linear.shape, lengths=(2, 3)))
    half = half_dtype("dtype", linear.dtype)
    grids = tuple(_take_grid(linear, name, experts, half) for name in _ARRAYS)
    format, origin = text("format", linear.format), integer("row_origin", linear.row_origin)
    return format, rows, columns, FLOATS[half], linear.interleaved, origin, grids


def _new_plain(head: tuple[Any, ...], groups: int, bias_dtype: int | None) -> tuple[View, Any]:
    view = View(*head)
    experts, rows, columns = view.shape
    if groups:
        view = view._replace(g_idx=np.zeros((experts, columns), np.int32), groups=groups)
    bias = (
        None if bias_dtype is None else matrix(np.empty((experts, rows), FLOAT_DTYPES[bias_dtype]))
    )
    return with_new_planes(view, like=np.empty(0)), bias


def _as_linear(marlin: MarlinLinear, view: View, bias: tuple[Array, int] | None) -> Linear:
    like = as_array("codes", marlin.codes)
    view = view.with_planes(lambda plane: alike(like, plane))
    weight = Quantized._from_view(view, stacked=len(marlin.shape) == 3)
    if bias is None:
        return Linear(weight, None)
    return Linear(weight, public(alike(like, on_host(bias[0]).reshape(weight.shape[:-1]))))


def _import(*linears: MarlinLinear) -> list[Linear]:
    marlin = tuple(map(_fields, linears))
    plain = tuple(_new_plain(*shapes) for shapes in _core.marlin_import((), marlin))
    _core.marlin_import(plain, marlin)
    return [_as_linear(linear, *pair) for linear, pair in zip(linears, plain, strict=True)]


def from_marlin(linear: MarlinLinear) -> Linear:
    """Undo `to_marlin`, or vLLM's preparation of a dense layer."""
    return _import(linear)[0]


def from_marlin_moe(gate_up: MarlinLinear, down: MarlinLinear) -> tuple[Linear, Linear]:
    """Undo `to_marlin_moe`, or vLLM's preparation of an MoE layer."""
    first, second = _import(gate_up, down)
    return first, second
