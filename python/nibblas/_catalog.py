"""What a checkpoint holds: its stored tensors, and the layers that they make up."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import Shape
from ._stored import DTYPES, shape_of

Axes: TypeAlias = Literal["unknown", "standard", "transposed"]
AXES: tuple[Axes, ...] = ("unknown", "standard", "transposed")  # as in nib_axes
Role: TypeAlias = Literal["other", "linear", "expert", "router", "embedding", "head"]
_ROLES: tuple[Role, ...] = get_args(Role)  # as in nib_layer_role
Entry = TypeVar("Entry")


@dataclass(frozen=True, slots=True)
class Layer:
    """A quantized weight of a checkpoint, or any float tensor of two or three axes.

    Attributes:
        name: The module's path, or a tensor's name if that does not end in ".weight".
        format: A format's name, or that of a ggml type which has none, such as "iq2_xs".
        convention: How it is stored; "float" if it is not quantized.
        shape: (N, K) or (E, N, K), even if it is stored transposed.
        axes: Whether a float tensor is stored [N, K] or [K, N]. "unknown" is read as "standard".
        nbytes: The size of `tensors`.
        tensors: The names of the tensors that hold the weight; for a stack, all its members'.
        extras: Those of the tensors beside it: the bias, and activation and KV-cache scales.
        bias: That of the bias, or None.
        members: For a stack of experts that are stored one each, their layers' names, in order.
        stack: The name of the stack that it is a member of, or None.
        role: What it is for, by its name. "other" includes float matrices with unfamiliar names.
        in_tower: Whether it handles images or sound, in a model that has other blocks for text.
        in_draft: Whether it only predicts further tokens, for speculative decoding.
        fused: The names of the layers that engines run as one product with it, and its own.
        fault: Why it cannot be read, as for ggml's IQ2_XS; or None.
    """

    name: str
    format: str
    convention: str
    shape: Shape
    axes: Axes
    nbytes: int
    tensors: tuple[str, ...]
    extras: tuple[str, ...]
    bias: str | None
    members: tuple[str, ...]
    stack: str | None
    role: Role
    in_tower: bool
    in_draft: bool
    fused: tuple[str, ...]
    fault: str | None = None


class Handle:
    """An open nib_checkpoint. Arrays hold the capsule itself, and so outlive `close`."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule
        self._layers: dict[str, Layer] = {}  # a stack's description takes as long as its members'

    @property
    def capsule(self) -> object:
        if (capsule := self._capsule) is None:
            raise ValueError("the checkpoint is closed")
        return capsule

    def close(self) -> None:
        self._capsule = None

    def layer(self, name: str) -> Layer | None:
        capsule = self.capsule
        if name not in self._layers and (layer := _describe_layer(capsule, name)):
            self._layers[name] = layer
        return self._layers.get(name)

    def tensor(self, name: str) -> NDArray[Any] | None:
        return _view_tensor(self.capsule, name)

    def metadata(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        while entry := _core.metadata_at(self.capsule, len(values)):
            values[entry[0]] = _value(*entry[1:])
        return values


def _strings(data: bytes) -> Iterator[str]:
    end = 0
    while end < len(data):
        begin = end + 8
        end = begin + int.from_bytes(data[end:begin], "little")
        yield data[begin:end].decode(errors="surrogateescape")


def _value(dtype: str, is_array: bool, data: bytes) -> Any:
    values = (
        list(_strings(data)) if dtype == "STRING" else np.frombuffer(data, DTYPES[dtype]).tolist()
    )
    return values if is_array else values[0]


def _describe_layer(capsule: object, name: str) -> Layer | None:
    if (found := _core.layer_describe((capsule, name))) is None:
        return None
    format, convention, extent, axes, nbytes, tensors, extras, members, stack = found[:9]
    role, in_tower, in_draft, fused, fault = found[9:]
    bias = extras[_core.BIAS]
    for member in filter(None, (_describe_layer(capsule, member) for member in members)):
        tensors += member.tensors
        extras += member.extras
    return Layer(
        name,
        format,
        convention,
        shape_of(*extent),
        AXES[axes],
        nbytes,
        tuple(tensor for tensor in tensors if tensor is not None),
        tuple(tensor for tensor in extras if tensor is not None),
        bias,
        tuple(members),
        stack,
        _ROLES[role],
        in_tower,
        in_draft,
        tuple(fused),
        fault,
    )


def _view_tensor(capsule: object, name: str) -> NDArray[Any] | None:
    if (found := _core.tensor_describe((capsule, name))) is None:
        return None
    dtype, bits, shape, buffer = found
    if bits >= 8:
        return np.ndarray(shape, DTYPES[dtype], buffer)
    if not bits:  # ggml's blocks
        row_bytes = len(memoryview(buffer)) // max(math.prod(shape[:-1]), 1)
        return np.ndarray((*shape[:-1], row_bytes), np.uint8, buffer)
    # NumPy has no dtypes under a byte, and a row of them need not end on one.
    *outer, last = shape if shape[-1] * bits % 8 == 0 else [math.prod(shape)]
    return np.ndarray((*outer, last * bits // 8), np.uint8, buffer)


class Catalog(Mapping[str, Entry]):
    """Looks entries up as they are asked for, since there may be a hundred thousand."""

    def __init__(
        self,
        handle: Handle,
        count: int,
        name_at: Callable[[object, int], str],
        find: Callable[[str], Entry | None],
    ) -> None:
        self._handle, self._count, self._name_at, self._find = handle, count, name_at, find

    def __getitem__(self, name: str) -> Entry:
        if (entry := self._find(name)) is None:
            raise KeyError(name)
        return entry

    def __iter__(self) -> Iterator[str]:
        return (self._name_at(self._handle.capsule, index) for index in range(self._count))

    def __len__(self) -> int:
        return self._count
