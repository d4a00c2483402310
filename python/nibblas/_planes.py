"""The plain arrays of a quantized weight: taking them from the caller, and cutting them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _core
from ._arrays import (
    FLOAT_DTYPES,
    Array,
    DType,
    Shape,
    Values,
    as_array,
    beside,
    coefficients,
    compact,
    empty,
    indices,
    moved,
    on_host,
    with_plain_strides,
    wrong_dtype,
)
from ._formats import Format, describe


class View(NamedTuple):
    """A nib_quantized. A dense weight is a stack of one expert."""

    format: str
    shape: Shape  # (experts, N, K)
    origin: Shape = (0, 0)
    scale_dtype: int = _core.F32
    g_idx: NDArray[Any] | None = None  # [K], or [experts, K]; always on the host
    groups: int = 0
    codes: Array | None = None  # this and the next two are [experts, rows, columns]
    scales: Array | None = None
    zeros: Array | None = None  # zero points or offsets
    global_scale: Array | None = None  # [experts]

    @property
    def sample(self) -> Array:
        """An array of the kind and device that results take after."""
        assert self.codes is not None
        return self.codes

    def holding(self, *planes: Array | None) -> "View":
        """With these codes, scales, zeros and global scale. Those that are left out become None."""
        return View(
            self.format, self.shape, self.origin, self.scale_dtype, self.g_idx, self.groups, *planes
        )

    def with_planes(self, change: Callable[[Array], Array]) -> "View":
        planes = self.codes, self.scales, self.zeros, self.global_scale
        return self.holding(*(None if plane is None else change(plane) for plane in planes))

    def to(self, device: str) -> "View":
        return self.with_planes(lambda plane: moved(plane, device))


_CODE_DTYPES: dict[int, DTypeLike] = {
    _core.ELEMENT_E4M3: ml_dtypes.float8_e4m3fn,
    _core.ELEMENT_BF16: ml_dtypes.bfloat16,
    _core.ELEMENT_F16: np.float16,
}
_SCALE_DTYPES: dict[int, DTypeLike] = {
    _core.SCALE_E8M0: ml_dtypes.float8_e8m0fnu,
    _core.SCALE_E4M3: ml_dtypes.float8_e4m3fn,
}


def plane_shapes(view: View) -> tuple[Shape, Shape]:
    """Return the shape of the codes, and that of the scales and zeros."""
    code_row_bytes, scale_rows, scale_columns, _ = _core.quantized_sizes(view)
    experts, rows, _ = view.shape
    return (experts, rows, code_row_bytes), (experts, scale_rows, scale_columns)


def plane_specs(view: View) -> list[tuple[Shape, DType] | None]:
    """The shapes and dtypes of the codes, scales, zeros and global scale; None where absent."""
    kind, (code_shape, block_shape) = describe(view.format), plane_shapes(view)
    byte, real = np.dtype(np.uint8), FLOAT_DTYPES[view.scale_dtype]
    scales = block_shape, real if kind.scale == _core.SCALE_FLOAT else byte
    zeros = block_shape, real if kind.zero == _core.ZERO_OFFSET else byte
    return [
        (code_shape, byte),
        None if kind.scale == _core.SCALE_NONE else scales,
        zeros if kind.zero else None,
        (view.shape[:1], np.dtype(np.float32)) if kind.has_global_scale else None,
    ]


def with_new_planes(view: View, like: Array) -> View:
    return view.holding(
        *(None if spec is None else empty(like, *spec) for spec in plane_specs(view))
    )


def _as_bytes(name: str, array: Array, dtype: DTypeLike) -> Array:
    if array.dtype not in (np.uint8, dtype):
        expected = dict.fromkeys(["uint8", np.dtype(dtype).name])
        raise wrong_dtype(name, array.dtype, " or ".join(expected))
    return with_plain_strides(array).view(np.uint8)


def take_codes(format: Format, codes: Values) -> Array:
    array = as_array("codes", codes, axes=1)
    if array.dtype.names == ("float4_e2m1fn_x2",) and format.element == _core.ELEMENT_E2M1:
        array = array.view(np.uint8)
    if array.dtype == np.int8 and format.element == _core.ELEMENT_INT8 and not format.zero:
        return array.view(np.uint8) ^ 0x80  # two's complement to offset binary
    return _as_bytes("codes", array, _CODE_DTYPES.get(format.element, np.uint8))


def take_scales(format: Format, scales: Values) -> Array:
    array = as_array("scales", scales)
    if format.scale != _core.SCALE_FLOAT:
        return _as_bytes("scales", array, _SCALE_DTYPES[format.scale])
    if array.dtype in _SCALE_DTYPES.values():
        return array.astype(np.float32)
    return coefficients("scales", scales)


def take_g_idx(g_idx: Values, shape: Shape) -> NDArray[Any]:
    array = on_host(compact(indices("g_idx", g_idx, np.int32)))
    if array.shape not in (shape[-1:], shape[:-2] + shape[-1:]):
        raise ValueError(f"g_idx has shape {array.shape}, but the weight has shape {shape}")
    return array


def take_global_scale(global_scale: Values, experts: int, like: Array) -> Array:
    array = beside(like, global_scale, coefficients("global_scale", global_scale))
    return compact(fit("global_scale", array, (experts,)), np.float32)


def fit(name: str, array: Array, shape: Shape) -> Array:
    """Give a plane its full shape. Axes of length 1 may be left out, and a scalar fills it."""
    if array.ndim == 0:
        return np.full(shape, array) if isinstance(array, np.ndarray) else array.full(shape)
    if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
        expected = shape[1:] if shape[0] == 1 and len(shape) > 1 else shape
        raise ValueError(f"{name} has shape {array.shape}, but must have {expected}")
    return with_plain_strides(array.reshape(shape))


def _covering(cut: range, origin: int, block: int) -> slice:
    """The entries that hold a range of elements, at `block` elements to an entry."""
    if block == 0:
        return slice(None)
    phase = origin % block
    return slice((phase + cut.start) // block, (phase + cut.stop - 1) // block + 1)


def shard(view: View, format: Format, experts: range, rows: range, columns: range) -> View:
    row_origin, column_origin = view.origin
    some_experts = slice(experts.start, experts.stop)

    def cut(plane: Array | None, *index: slice) -> Array | None:
        return None if plane is None else plane[some_experts, *index]

    if format.bits == 4:
        code_columns = _covering(columns, column_origin, 2)
    else:
        code_columns = slice(columns.start * format.bits // 8, columns.stop * format.bits // 8)
    block_rows = _covering(rows, row_origin, format.block_rows)
    block_columns = _covering(columns, column_origin, format.block_columns)
    g_idx = view.g_idx
    if g_idx is not None:
        block_columns = slice(None)  # any input may belong to any group
        g_idx = (g_idx if g_idx.ndim == 1 else g_idx[some_experts])[
            ..., columns.start : columns.stop
        ]
    return view._replace(
        shape=(len(experts), len(rows), len(columns)),
        origin=(row_origin + rows.start, column_origin + columns.start),
        g_idx=g_idx,
        codes=cut(view.codes, slice(rows.start, rows.stop), code_columns),
        scales=cut(view.scales, block_rows, block_columns),
        zeros=cut(view.zeros, block_rows, block_columns),
        global_scale=cut(view.global_scale),
    )
