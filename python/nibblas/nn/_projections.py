"""Linear layers of one input, fused."""

import contextlib
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Self

import torch
from torch import Tensor

from .._matmul import Precision
from .._weight import Weight, pack
from . import functional
from ._contents import Contents
from ._linear import Linear
from ._module import Values
from ._tensor import PackedTensor, contents_of


def _cut(weight: Weight, sizes: Sequence[int]) -> list[Contents]:
    ends = accumulate(sizes)
    return [Contents(weight, range(end - size, end)) for size, end in zip(sizes, ends, strict=True)]


def _kind(layer: Linear) -> object:
    contents = contents_of(layer.weight)
    return contents and (contents.packed.format, contents.packed.device)


def _is_plain(layer: torch.nn.Module) -> bool:
    """Whether its call is only its product."""
    return type(layer) is Linear and not (
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
        or "forward" in layer.__dict__
    )


class Projections(torch.nn.ModuleList):
    """Linear layers that take the same input, such as q, k and v. A call gives all their outputs.

    Neighbours of one format are packed again as one weight, and take one product. Each layer stays
    a whole module, but called alone it pays for that whole product. If one has a hook, or is
    replaced, say by an adapter, the layers are called one by one.
    """

    def __init__(self, *layers: Linear) -> None:
        if not layers or not all(isinstance(layer, Linear) for layer in layers):
            raise ValueError(f"layers are {layers!r}, but must be one or more nibblas.nn.Linear")
        if len(inputs := {layer.in_features for layer in layers}) > 1:
            raise ValueError(f"the layers have {sorted(inputs)} inputs, but must take the same")
        super().__init__(layers)
        self.fuse()
        self.register_load_state_dict_post_hook(Projections.fuse)  # type: ignore[no-untyped-call]

    @classmethod
    def from_packed(
        cls,
        weight: Weight,
        biases: Sequence[Values | None] | None = None,
        precision: Precision = "accurate",
        *,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Make a layer of each part that `weight` was packed from."""
        parts = _cut(weight, [len(rows) for rows in weight._parts])
        if biases is not None and len(biases) != len(parts):
            raise ValueError(f"there are {len(biases)} biases, but {len(parts)} parts")
        weights = (PackedTensor(part, dtype, precision) for part in parts)
        pairs = zip(weights, biases or [None] * len(parts), strict=True)
        return cls(*(Linear(part, bias, precision) for part, bias in pairs))

    def fuse(self, *_: object) -> None:
        """Pack the layers together again, after their weights were replaced."""
        for kind, run in groupby((layer for layer in self if isinstance(layer, Linear)), _kind):
            weights = [layer.weight for layer in run]
            if not kind or len(functional._fused_run(weights)) == len(weights):
                continue
            with contextlib.suppress(ValueError):  # their scales' dtypes or act-orders may differ
                fused = pack([part for weight in weights for part in weight.unpack()])
                parts = _cut(fused, [len(weight) for weight in weights])
                for weight, part in zip(weights, parts, strict=True):
                    weight.copy_(PackedTensor(part))

    def __getitem__(self, index):  # type: ignore[no-untyped-def]
        layers = list(self)[index]
        return torch.nn.ModuleList(layers) if isinstance(index, slice) else layers

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return each layer's output. Those of one product are views of one tensor."""
        layers: list[Linear] = list(self)  # type: ignore[arg-type]
        for layer in layers:
            if not _is_plain(layer) or layer.precision != layers[0].precision:
                return tuple([layer(x) for layer in layers])
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        return functional.projections(x, weights, biases, layers[0].precision)
