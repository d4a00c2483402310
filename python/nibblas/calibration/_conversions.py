"""How stored tensors become a model's parameters, and where a layer's rows are among those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import Checkpoint, Layer
from .._tensors import from_numpy


class Place(NamedTuple):
    """Where a checkpoint's layer is in the model."""

    parameter: str
    expert: int | None
    rows: Tensor | slice
    transposed: bool

    def select(self, parameter: Tensor) -> Tensor:
        """Return the layer's values, [N, K] or [E, N, K]: a view, if `rows` is a slice."""
        matrices = parameter.mT if self.transposed else parameter
        return (matrices if self.expert is None else matrices[self.expert])[..., self.rows, :]


@dataclass(frozen=True, eq=False)
class Conversion:
    """`apply` takes the stored tensors that `sources` names, and gives some of the model's."""

    sources: Sequence[str]
    apply: Callable[[Sequence[Tensor]], dict[str, Tensor]]

    def read(self, checkpoint: Checkpoint) -> list[Tensor]:
        return [from_numpy(checkpoint.tensors[name]) for name in self.sources]


def renaming(source: str, target: str) -> Conversion:
    return Conversion([source], lambda tensors: {target: tensors[0]})


def find_places(checkpoint: Checkpoint, conversion: Conversion) -> dict[str, Place]:
    """Return the places of the layers that a conversion reads, where each stays in one parameter.

    It converts the rows' numbers in place of their values, which need not tell rows apart.
    """
    numbers, inputs, count = {}, [], 1  # 0 is for what belongs to no layer
    for name, stored in zip(conversion.sources, conversion.read(checkpoint), strict=True):
        labels = torch.zeros((), dtype=torch.int32)
        if layer := layer_of(checkpoint, name):
            first, count = count, count + math.prod(layer.shape[:-1])
            numbers[layer.name] = torch.arange(first, count).view(layer.shape[:-1])
            labels = numbers[layer.name].int().unsqueeze(-2 if layer.axes == "transposed" else -1)
        inputs.append(labels.expand(stored.shape))

    places: dict[str, Place] = {}
    for parameter, result in conversion.apply(inputs).items() if numbers else ():
        for transposed in (False, True) if result.ndim in (2, 3) else ():
            matrices = result.mT if transposed else result
            labels = matrices[..., 0].flatten().long()
            positions = torch.full((count,), -1)
            positions[labels.clamp(0, count - 1)] = torch.arange(len(labels))
            for name, wanted in numbers.items():
                is_whole = checkpoint.layers[name].shape[-1] == matrices.shape[-1]
                if is_whole and (found := _rows_at(positions[wanted], matrices.shape[:-1])):
                    places.setdefault(name, Place(parameter, *found, transposed))
    return places


def layer_of(checkpoint: Checkpoint, tensor: str) -> Layer | None:
    layer = checkpoint.layers.get(tensor.removesuffix(".weight"))
    return layer if layer and layer.tensors == (tensor,) and not layer.members else None


def _rows_at(positions: Tensor, shape: torch.Size) -> tuple[int | None, Tensor | slice] | None:
    """The expert and the rows that these flat positions are, if a `Place` can say so."""
    if positions.min() < 0:
        return None
    experts, rows = positions // shape[-1], positions % shape[-1]
    if positions.ndim == 1:
        if (experts != experts[0]).any():
            return None
        return int(experts[0]) if len(shape) == 2 else None, _as_slice(rows)
    in_order = (experts == torch.arange(len(experts))[:, None]).all() and (rows == rows[0]).all()
    return (None, _as_slice(rows[0])) if in_order and shape[:-1] == experts.shape[:-1] else None


def _as_slice(rows: Tensor) -> Tensor | slice:
    start, step = int(rows[0]), int(rows[1] - rows[0]) if len(rows) > 1 else 1
    is_even = step > 0 and bool((rows.diff() == step).all())
    return slice(start, int(rows[-1]) + 1, step) if is_even else rows


def join_experts(members: Sequence[Place | None]) -> Place | None:
    """The place of a stack, if its members are the experts of one parameter, in their order."""
    first = members[0]
    for expert, place in enumerate(members):
        if first is None or place is None or place.expert != expert:
            return None
        if (place.parameter, place.transposed) != (first.parameter, first.transposed):
            return None
        if _listed(place.rows) != _listed(first.rows):
            return None
    return first and first._replace(expert=None)


def _listed(rows: Tensor | slice) -> object:
    return rows if isinstance(rows, slice) else rows.tolist()
