"""Packed weights."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from . import _core
from ._arrays import Array, DTypeName, Shape, empty, float_dtype, public, tensors
from ._devices import CPU, call, device_name
from ._planes import View, with_new_planes
from ._quantized import Quantized, require_quantized, stack_shape


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Weight:
    """A weight arranged for the kernels of one tier or GPU, as `pack` makes it.

    It keeps nothing of its source and never changes, so many threads may multiply by it at once.
    A pickle holds its plain arrays, which are packed again by the machine that loads them.
    """

    format: str
    shape: Shape  # (N, K), or (E, N, K)
    isa: str
    nbytes: int
    device: str  # "cpu", or a GPU such as "cuda:0"
    _handle: object = field(repr=False)
    _memory: Array | None = field(repr=False)  # on a GPU, from torch's allocator
    _parts: tuple[range, ...] = field(repr=False)  # each one's rows, counted from its origin
    _unrounded: "Weight | None" = field(default=None, repr=False)  # of f32 on a GPU, on the host
    _copies: "WeakValueDictionary[str, Weight]" = field(
        default_factory=WeakValueDictionary, repr=False
    )

    def to(self, device: object) -> "Weight":
        """Return the weight packed for a device such as "cuda", with the same values."""
        place = device_name(device)
        if place == self.device:
            return self
        # Layers that share a weight here then share one there.
        copy = self._copies[place] = self._copies.get(place) or pack(unpack(self), place)
        return copy

    def dequantize(self, *, out_dtype: DTypeName = None) -> Any:
        """Return the weight's values on its device, in float32 unless `out_dtype` is given."""
        return values_of(unpack(self), out_dtype)

    def __reduce__(self) -> tuple[object, ...]:
        # torch.save stores tensors compactly, and torch.load can map them to another device.
        like = tensors().device_bytes(0, self.device) if "torch" in sys.modules else None
        return pack, (list(read(self, like=like)),)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def pack(quantized: Quantized | Sequence[Quantized], device: object = None) -> Weight:
    """Pack a quantized weight for multiplying, or several with their outputs one after another.

    The parts of a list must agree in format, scale dtype, experts and inputs. Each keeps its own
    scales and global scale. `device` is "cpu" or a GPU such as "cuda"; by default, where the first
    part lies.
    """
    given = quantized if isinstance(quantized, Sequence) else [quantized]
    parts = [require_quantized("pack", part) for part in given]
    if not parts:
        raise ValueError("pack was given 0 weights")
    place = parts[0].device if device is None else device_name(device)
    views = tuple(part._view.to(place) for part in parts)
    memory = None
    if place != CPU:
        memory = tensors().device_bytes(call(place, _core.packed_size, views), place)
    handle = call(place, _core.pack, views, memory)
    shapes, origins = [part.shape for part in parts], [part.origin[0] for part in parts]
    weight = as_weight(handle, shapes, origins, place, memory)
    if place != CPU and weight.format == "f32":
        return replace(weight, _unrounded=pack(parts, CPU))
    return weight


def unpack(weight: Weight) -> list[Quantized]:
    """Return the parts that a weight was packed from, exactly, as new arrays on its device."""
    handle_of("weight", weight)
    return list(read(weight))


def describe_pieces(
    weight: Weight, rows: range | None = None, expert: int | None = None
) -> Iterator[tuple[View, int]]:
    """For each part that some outputs lie in, give a view without planes, and its first row."""
    experts, outputs, inputs = stack_shape(weight.shape)
    rows = range(outputs) if rows is None else rows
    starts = accumulate(map(len, weight._parts), initial=0)
    for part, start in zip(weight._parts, starts, strict=False):
        if not (kept := part[max(rows.start - start, 0) : max(rows.stop - start, 0)]):
            continue
        first, g_idx = start + kept.start - part.start, np.empty((experts, inputs), np.int32)
        described = call(weight.device, _core.weight_source, weight._handle, first, g_idx)
        scale_dtype, column, groups, differ = described
        shape = experts if expert is None else 1, len(kept), inputs
        view = View(weight.format, shape, (kept.start, column), scale_dtype, groups=groups)
        if groups:
            shared = not differ or expert is not None
            view = view._replace(g_idx=g_idx[expert or 0].copy() if shared else g_idx)
        yield view, first


def read(
    weight: Weight, rows: range | None = None, expert: int | None = None, like: Array | None = None
) -> Iterator[Quantized]:
    """Read some outputs back, as a piece for each part that they lie in."""
    if weight._unrounded:
        yield from (piece.to(weight.device) for piece in read(weight._unrounded, rows, expert))
        return
    if like is None:
        like = np.empty(0) if weight._memory is None else weight._memory
    for described, first in describe_pieces(weight, rows, expert):
        view = with_new_planes(described, like)
        if view.groups:  # one that no input uses is not written
            for name in view.planes.keys() - {"codes"}:
                public(view.planes[name])[...] = 0
        call(weight.device, _core.weight_read, weight._handle, view, expert or 0, first)
        yield Quantized._from_view(view, stacked=len(weight.shape) == 3 and expert is None)


def values_of(parts: Sequence[Quantized], dtype: DTypeName) -> Any:
    """The values of some parts, with their outputs one after another."""
    *experts, _, inputs = parts[0].shape
    ends = list(accumulate(part.shape[-2] for part in parts))
    dtype = np.dtype(np.float32) if dtype is None else float_dtype("out_dtype", dtype)
    values = public(empty(parts[0]._view.sample, (*experts, ends[-1], inputs), dtype))
    for part, end in zip(parts, ends, strict=True):
        part.dequantize(out=values[..., end - part.shape[-2] : end, :])
    return values


def as_weight(
    handle: object,
    shapes: Sequence[Shape],
    row_origins: Sequence[int],
    device: str,
    memory: Array | None,
) -> Weight:
    """`shapes` and `row_origins` are those of its parts."""
    format, isa, rows, columns, nbytes = _core.weight_describe(handle)
    parts = (range(at, at + shape[-2]) for shape, at in zip(shapes, row_origins, strict=True))
    shape = *shapes[0][:-2], rows, columns
    return Weight(format, shape, isa, nbytes, device, handle, memory, tuple(parts))


def handle_of(name: str, weight: Weight) -> object:
    if not isinstance(weight, Weight):
        raise ValueError(f"{name} is a {type(weight).__name__}, but must come from nibblas.pack")
    return weight._handle
