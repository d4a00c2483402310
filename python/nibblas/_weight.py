"""Packed weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import _core
from ._arrays import Array, Shape, tensors
from ._devices import CPU, call, device_name
from ._quantized import Quantized, require_quantized


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """A weight arranged for the kernels of one tier or GPU, as `pack` makes it.

    It keeps nothing of its source, and many threads may multiply by it at once. It cannot be
    pickled: store the `Quantized` instead.
    """

    format: str
    shape: Shape  # (N, K), or (E, N, K)
    isa: str
    nbytes: int
    device: str  # "cpu", or a GPU such as "cuda:0"
    _handle: object = field(repr=False)
    _memory: Array | None = field(repr=False)  # on a GPU, from torch's allocator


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
    return as_weight(call(place, _core.pack, views, memory), parts[0].shape[:-2], place, memory)


def as_weight(handle: object, experts: Shape, device: str, memory: Array | None) -> Weight:
    format, isa, rows, columns, nbytes = _core.weight_describe(handle)
    return Weight(format, (*experts, rows, columns), isa, nbytes, device, handle, memory)


def handle_of(name: str, weight: Weight) -> object:
    if not isinstance(weight, Weight):
        raise ValueError(f"{name} is a {type(weight).__name__}, but must come from nibblas.pack")
    return weight._handle
