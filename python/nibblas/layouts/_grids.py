"""One array at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _core
from .._arrays import (
    Array,
    DType,
    Like,
    Shape,
    Values,
    alike,
    as_array,
    compact,
    detached,
    empty,
    indices,
    is_torch,
    on_host,
    public,
    wrong_dtype,
)
from .._devices import call
from .._planes import fit
from .._results import deliver, take_out
from .._scalars import integer, integers, text
from .._settings import listed

LAYOUTS = tuple(listed(_core.layout_at))

_ENTRY_DTYPES: dict[int, DType] = {1: np.dtype(np.uint8), 4: np.dtype(np.int32)}


def _check_axes(name: str, shape: Shape) -> None:
    if len(shape) not in (1, 2, 3) or 0 in shape:
        raise ValueError(f"{name} has shape {shape}, but needs 1 to 3 axes, none of length 0")


def take_grid(name: str, values: Values) -> Array:
    """Take [columns], [rows, columns] or [experts, rows, columns], even from a parameter."""
    array = as_array(name, detached(values))
    _check_axes(name, array.shape)
    if array.dtype.hasobject:
        raise wrong_dtype(name, array.dtype, "plain data, without references")
    return compact(array)


def full_shape(shape: Shape) -> Shape:
    return (1, 1, *shape)[-3:]


def take_extent(name: str, values: Values) -> tuple[Shape, int]:
    """Take a grid's full shape and entry size. No values are read, so a meta tensor will do."""
    array: Any = values if is_torch(values) else np.asarray(values)
    shape = tuple(array.shape)
    _check_axes(name, shape)
    return full_shape(shape), array.itemsize


def _shaped_like(array: Array, shape: Shape) -> Shape:
    """Drop from (experts, rows, columns) the axes of length 1 that `array` lacks."""
    return shape[-max(array.ndim, 1 if shape[1] == 1 else 2) :]


def _last_axes(array: Array, shape: Sequence[int]) -> Shape:
    last = integers("shape", shape, lengths=(1, 2))
    if min(last) < 1:
        raise ValueError(f"shape is {shape!r}, but its lengths must be at least 1")
    return (*full_shape(array.shape)[: -len(last)], *last)


def _rearrange(
    back: bool,
    values: Values,
    layout: str,
    shape: Sequence[int] | None,
    perm: Values | None,
    out: Any,
) -> Any:
    source = take_grid("array", values)
    extent = full_shape(source.shape), source.itemsize
    full, entry_bytes = _core.rearranged_shape(back, text("layout", layout), extent)
    wanted = _shaped_like(source, full if shape is None else _last_axes(source, shape))
    dtype = source.dtype if entry_bytes == source.itemsize else _ENTRY_DTYPES[entry_bytes]
    target = empty(source, wanted, dtype) if out is None else take_out(out, wanted)
    if target.dtype != dtype:
        raise wrong_dtype("out", target.dtype, str(dtype))
    result, target = public(target) if out is None else out, compact(target)
    if perm is None:
        call(source.device, _core.rearrange, back, layout, source, target, None)
        return deliver(result, target)

    inputs = 16 * full_shape((source if back else target).shape)[1]  # a row holds 16 inputs
    order = compact(fit("perm", on_host(indices("perm", perm, np.int32)), (full[0], inputs)))
    filled = on_host(target)
    _core.rearrange(back, layout, on_host(source), filled, order)
    return deliver(result, alike(target, filled))


def arrange(
    array: Like, layout: str, *, perm: Values | None = None, out: Like | None = None
) -> Like:
    """Return a plain array in a layout.

    The result keeps the dtype if its entries keep their size, and is otherwise uint8 or int32.

    Args:
        array: One row, [rows, columns], or [experts, rows, columns].
        layout: One of `LAYOUTS`.
        perm: For "marlin-4bit" and "marlin-8bit", [K] or [experts, K]: arranged input k is plain
            input perm[k].
        out: An array to fill and return.
    """
    result: Like = _rearrange(False, array, layout, None, perm, out)
    return result


def restore(
    array: Like,
    layout: str,
    shape: Sequence[int] | None = None,
    *,
    perm: Values | None = None,
    out: Like | None = None,
) -> Like:
    """Undo `arrange`. `shape` is the plain (rows, columns); without it, any padding stays."""
    result: Like = _rearrange(True, array, layout, shape, perm, out)
    return result


def pad(array: Like, shape: Sequence[int], *, parts: int = 1) -> Like:
    """Pad an array's last axes with zeros, or cut them, to the lengths in `shape`.

    Each row is `parts` equal runs that are padded or cut separately: 2 for gate and up.
    """
    source: Array = take_grid("array", array)
    padded = np.empty(_shaped_like(source, _last_axes(source, shape)), source.dtype)
    _core.pad(on_host(source), padded, integer("parts", parts))
    result: Like = public(alike(source, padded))
    return result
