"""What checkpoints and conventions share: safetensors' dtypes, parts, and borrowed planes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ._arrays import DType, Shape
from ._planes import PLANES, View, extents
from ._quantized import as_range

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(np.bool_),
    **{
        f"{kind}{bits}": np.dtype(f"{kind.lower()}{bits // 8}")
        for kind in "IU"
        for bits in (8, 16, 32, 64)
    },
    **{f"F{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}

Cut: TypeAlias = slice | None
Part: TypeAlias = tuple[tuple[int, int], ...]  # a nib_part
_Plane: TypeAlias = tuple[Any, int, int] | None  # a buffer, and its row and expert strides
Borrowed: TypeAlias = tuple[tuple[str, Shape, Shape, int], int, bool, _Plane, list[_Plane]]


def shape_of(experts: int, rows: int, columns: int) -> Shape:
    """From C's way of giving a shape, where a dense layer has no experts."""
    return (experts, rows, columns) if experts else (rows, columns)


def part_of(shape: Shape, experts: Cut, rows: Cut, columns: Cut) -> tuple[Part, Shape]:
    """Resolve slices against a layer's shape, and also return the shape that they leave."""
    if len(shape) == 2 and experts is not None:
        raise ValueError(f"experts is {experts!r}, but the layer of shape {shape} has none")
    cuts = (slice(None) if cut is None else cut for cut in (experts, rows, columns)[-len(shape) :])
    ranges = list(map(as_range, cuts, shape))
    part = (0, 0), *((kept.start, kept.stop) for kept in ranges)
    return part[-3:], tuple(map(len, ranges))


def _array(plane: _Plane, shape: Shape, dtype: DType) -> NDArray[Any] | None:
    if plane is None:
        return None
    buffer, row_bytes, expert_bytes = plane
    strides = {1: (dtype.itemsize,), 2: (expert_bytes, dtype.itemsize)}.get(len(shape))
    return np.ndarray(shape, dtype, buffer, 0, strides or (expert_bytes, row_bytes, dtype.itemsize))


def borrowed_view(borrowed: Borrowed) -> View:
    """Put arrays over the planes of a nib_quantized that C has filled in."""
    head, groups, g_idx_per_expert, g_idx, planes = borrowed
    experts, _, columns = head[1]
    g_idx_shape = (experts, columns) if g_idx_per_expert else (columns,)
    view = View(*head, g_idx=_array(g_idx, g_idx_shape, DTYPES["I32"]), groups=groups)
    lent = dict(zip(PLANES, planes, strict=True))
    return view.holding(
        **{name: _array(lent[name], at.shape, at.dtype) for name, at in extents(view).items()}
    )
