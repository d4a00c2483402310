"""The layers that are to be quantized, as matrices of the model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import Plan, Quantized
from ._model import FloatModel, Place
from ._tracing import Matrix


class Part(NamedTuple):
    """A dense layer, or one expert of a stack."""

    layer: str
    expert: int | None  # of the layer
    place: Place

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.place.parameter, self.place.expert)

    def of(self, layer: Quantized) -> Quantized:
        return layer if self.expert is None else layer[self.expert]

    def fill(self, weight: Tensor, layer: Quantized) -> None:
        """Write the part's values into its parameter, as `oriented` gives that."""
        matrix = weight if self.place.expert is None else weight[self.place.expert]
        matrix[self.place.rows] = (
            self.of(layer).dequantize(out_dtype=weight.dtype).to(weight.device)
        )


class Layers:
    """Attributes:
    parts: Of each layer that the model has a place for.
    """

    def __init__(self, source: FloatModel, plan: Plan) -> None:
        self.parts: dict[str, list[Part]] = {}
        for layer in plan.layers:
            members = source.checkpoint.layers[layer.name].members
            if members:
                places = [source.locate(member) for member in members]
            elif (whole := source.locate(layer.name)) and len(layer.shape) == 3:
                places = [whole._replace(expert=expert) for expert in range(layer.shape[0])]
            else:
                places = [whole]
            if all(places):
                self.parts[layer.name] = [
                    Part(layer.name, expert if len(layer.shape) == 3 else None, place)
                    for expert, place in enumerate(filter(None, places))
                ]
        self._transposed = {part.place.parameter: part.place.transposed for part in self}

    def __iter__(self) -> Iterator[Part]:
        return (part for parts in self.parts.values() for part in parts)

    @property
    def parameters(self) -> list[str]:
        return list(self._transposed)

    def within(self, parameters: Iterable[str]) -> dict[str, list[Part]]:
        """Return the layers that these parameters hold."""
        held = set(parameters)
        return {
            name: parts
            for name, parts in self.parts.items()
            if all(part.place.parameter in held for part in parts)
        }

    def importance(self, plan: Plan, measured: Mapping[Matrix, Tensor]) -> dict[str, NDArray[Any]]:
        """Return it by layer. What no token reached is taken to matter as little as any does."""
        least = min((float(each.mean()) for each in measured.values()), default=1)
        result = {}
        for layer in plan.layers:
            unknown = torch.full(layer.shape[-1:], least)
            rows = [measured.get(part.matrix, unknown) for part in self.parts.get(layer.name, ())]
            result[layer.name] = (torch.stack(rows).squeeze(0) if rows else unknown).numpy()
        return result

    def oriented(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return views of the parameters that are [N, K] or [E, N, K]."""
        return {k: v.mT if self._transposed[k] else v for k, v in parameters.items()}
