"""The plain arrays of a quantized weight: taking them from the caller, and cutting them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import (
    FLOATS,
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
from ._devices import call
from ._formats import Format


class View(NamedTuple):
    """A nib_quantized. A dense weight is a stack of one expert."""

    format: str
    shape: Shape  # (experts, N, K)
    origin: Shape = (0, 0)
    scale_dtype: int = _core.F32
    g_idx: NDArray[Any] | None = None  # [K], or [experts, K]; always on the host
    groups: int = 0
    # The planes, in the order of nib_plane_role. All but one are [experts, rows, columns].
    codes: Array | None = None
    scales: Array | None = None
    zeros: Array | None = None  # zero points or offsets
    global_scale: Array | None = None  # [experts]
    sub_scales: Array | None = None
    minimums: Array | None = None
    high_bits: Array | None = None

    @property
    def sample(self) -> Array:
        """An array of the kind and device that results take after."""
        assert self.codes is not None
        return self.codes

    @property
    def planes(self) -> dict[str, Array]:
        return {name: plane for name in PLANES if (plane := getattr(self, name)) is not None}

    def holding(self, **planes: Array | None) -> "View":
        """With these planes, and no others."""
        return View(
            self.format,
            self.shape,
            self.origin,
            self.scale_dtype,
            self.g_idx,
            self.groups,
            **planes,
        )

    def with_planes(self, change: Callable[[Array], Array]) -> "View":
        return self.holding(**{name: change(plane) for name, plane in self.planes.items()})

    def to(self, device: str) -> "View":
        return self.with_planes(lambda plane: moved(plane, device))


PLANES = View._fields[View._fields.index("codes") :]

# The dtypes that stand for each kind of entry. Floats of one byte are held as uint8.
_DTYPES: dict[int, DType] = {
    _core.ENTRY_UNSIGNED: np.dtype(np.uint8),
    _core.ENTRY_SIGNED: np.dtype(np.int8),
    _core.ENTRY_E2M1: np.dtype(np.uint8),
    _core.ENTRY_IQ4: np.dtype(np.uint8),
    _core.ENTRY_NF4: np.dtype(np.uint8),
    _core.ENTRY_BNB_FP4: np.dtype(np.uint8),
    _core.ENTRY_E4M3: np.dtype(ml_dtypes.float8_e4m3fn),
    _core.ENTRY_E8M0: np.dtype(ml_dtypes.float8_e8m0fnu),
    _core.ENTRY_F32: np.dtype(np.float32),
    _core.ENTRY_F16: np.dtype(np.float16),
    _core.ENTRY_BF16: np.dtype(ml_dtypes.bfloat16),
}


class Extent(NamedTuple):
    """The form of a plane's array."""

    shape: Shape
    dtype: DType


def extents(view: View) -> dict[str, Extent]:
    """The planes that a view's format has, as C measures them."""
    found = {}
    for name, extent in zip(PLANES, _core.quantized_sizes(view.holding())[0], strict=True):
        entry, rows, row_bytes = extent
        if not entry:
            continue
        is_float = _DTYPES[entry] in FLOATS and name != "codes"  # which are always held as bytes
        dtype = _DTYPES[entry] if is_float or entry == _core.ENTRY_SIGNED else np.dtype(np.uint8)
        shape = view.shape[0], rows, row_bytes // dtype.itemsize
        found[name] = Extent(shape[:1] if name == "global_scale" else shape, dtype)
    return found


def with_new_planes(view: View, like: Array) -> View:
    """Each plane is an array of its own, since torch and safetensors store them apart."""
    return view.holding(
        **{name: empty(like, extent.shape, extent.dtype) for name, extent in extents(view).items()}
    )


def _as_bytes(name: str, array: Array, dtype: DType) -> Array:
    if array.dtype not in (np.uint8, dtype):
        raise wrong_dtype(name, array.dtype, " or ".join(dict.fromkeys(["uint8", dtype.name])))
    return with_plain_strides(array).view(np.uint8)


def take_codes(format: Format, codes: Values) -> Array:
    array, entry = as_array("codes", codes, axes=1), format.entries[0]
    if array.dtype.names == ("float4_e2m1fn_x2",) and entry == _core.ENTRY_E2M1:
        array = array.view(np.uint8)
    if array.dtype == np.int8 and format.is_integer and format.bits == 8 and not format.zero:
        return array.view(np.uint8) ^ 0x80  # two's complement to offset binary
    return _as_bytes("codes", array, _DTYPES[entry])


def take_entries(name: str, entry: int, values: Values) -> Array:
    """Take a plane that has an entry for each block or sub-block."""
    if entry in (_core.ENTRY_UNSIGNED, _core.ENTRY_SIGNED):
        return indices(name, values, _DTYPES[entry].type)
    array = as_array(name, values)
    if entry == _core.ENTRY_FLOAT:
        is_small = array.dtype in (_DTYPES[_core.ENTRY_E4M3], _DTYPES[_core.ENTRY_E8M0])
        return array.astype(np.float32) if is_small else coefficients(name, values)
    if _DTYPES[entry] not in FLOATS:
        return _as_bytes(name, array, _DTYPES[entry])
    if array.dtype != _DTYPES[entry]:
        raise wrong_dtype(name, array.dtype, _DTYPES[entry].name)
    return array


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


def _some_experts(view: View, experts: range) -> View:
    cut = slice(experts.start, experts.stop)
    if view.g_idx is not None and view.g_idx.ndim > 1:
        view = view._replace(g_idx=view.g_idx[cut])
    return view._replace(shape=(len(experts), *view.shape[1:])).with_planes(lambda p: p[cut])


def shard(view: View, experts: range, rows: range, columns: range) -> View:
    """nib_shard makes the cut. Its planes become slices, which keep their memory alive."""
    whole = _some_experts(view, experts)
    cut = (rows.start, rows.stop), (columns.start, columns.stop)
    shape, origin, groups, starts = call(view.sample.device, _core.shard, whole, *cut)
    g_idx = None if whole.g_idx is None else whole.g_idx[..., columns.start : columns.stop]
    part = whole._replace(shape=shape, origin=origin, g_idx=g_idx, groups=groups)

    planes = whole.planes
    for name, extent in extents(part).items():
        if name in planes and len(extent.shape) > 1:
            row, byte = starts[PLANES.index(name)]
            column, (_, height, width) = byte // extent.dtype.itemsize, extent.shape
            planes[name] = planes[name][:, row : row + height, column : column + width]
    return part.holding(**planes)
