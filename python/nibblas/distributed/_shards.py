"""Which part of a weight a rank owns, and reading that part alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .._checkpoint import Checkpoint
from .._quantized import Quantized
from .._scalars import integer
from .._weight import Weight, pack
from ..nn._module import Values, as_tensor
from ._collectives import Group

Whole: TypeAlias = Quantized | str | Sequence[Quantized] | Sequence[str]
Device: TypeAlias = str | torch.device | None

ALL = slice(None)


def shards(length: int, group: Group, multiple_of: int) -> list[slice]:
    ranks = dist.get_world_size(group)
    if ranks < 1:
        raise ValueError("this process is not in the group")
    if integer("multiple_of", multiple_of) < 1 or length % multiple_of:
        raise ValueError(f"multiple_of is {multiple_of}, but must divide the length {length}")
    units = length // multiple_of
    if units < ranks:
        raise ValueError(
            f"a length of {length}, in units of {multiple_of}, is too short for {ranks} ranks"
        )
    each, extra = divmod(units, ranks)
    starts = [(rank * each + min(rank, extra)) * multiple_of for rank in range(ranks + 1)]
    return list(map(slice, starts, starts[1:]))


def shard(length: int, group: Group = None, multiple_of: int = 1) -> slice:
    """Return this rank's part of an axis, as every layer here cuts it.

    The parts are as even as they can be, the longer ones first, and each is a multiple of
    `multiple_of`, such as the size of an attention head.
    """
    return shards(length, group, multiple_of)[dist.get_rank(group)]


@dataclass(frozen=True)
class Source:
    """A whole weight that has not been read: one layer, or several with their outputs in a row."""

    name: str
    whole: Whole
    given_bias: Values | None
    axes: str
    checkpoint: Checkpoint | None
    format: str | None
    device: Device

    def __post_init__(self) -> None:
        kind = Quantized if self.checkpoint is None else str
        if not self.layers or not all(isinstance(layer, kind) for layer in self.layers):
            raise ValueError(
                f"{self.name} is {self.whole!r}, but must be a Quantized, or with checkpoint= a "
                "layer's name, or a list of them"
            )
        if self.format is not None and self.checkpoint is None:
            raise ValueError(f"format is {self.format!r}, but {self.name} is quantized already")
        if any(len(shape) != len(self.axes) for shape in self.shapes):
            raise ValueError(f"{self.name} has shapes {self.shapes}, not [{', '.join(self.axes)}]")
        if len({shape[:-2] + shape[-1:] for shape in self.shapes}) > 1:
            raise ValueError(f"the parts of {self.name} have shapes {self.shapes}, which disagree")

    @property
    def layers(self) -> list[Any]:
        return list(self.whole) if isinstance(self.whole, list | tuple) else [self.whole]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        if self.checkpoint is None:
            return [layer.shape for layer in self.layers]
        return [self.checkpoint.layers[layer].shape for layer in self.layers]

    @property
    def outputs(self) -> list[int]:
        return [shape[-2] for shape in self.shapes]

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, _, inputs = self.shapes[0]
        return (*experts, sum(self.outputs), inputs)

    def own_rows(self, sections: Sequence[int], group: Group, multiple_of: int = 1) -> list[slice]:
        """This rank's run of rows in each section."""
        if sum(sections) != self.shape[-2]:
            raise ValueError(f"sections are {sections}, but must add up to {self.shape[-2]}")
        runs = (shard(length, group, multiple_of) for length in sections)
        firsts = accumulate(sections, initial=0)
        return [slice(at + run.start, at + run.stop) for run, at in zip(runs, firsts, strict=False)]

    def pack(
        self, *, experts: slice = ALL, rows: Sequence[slice] = (ALL,), columns: slice = ALL
    ) -> Weight:
        """Pack some runs of the rows, which are numbered through all the layers."""
        layers, cuts = [], []
        for run in rows:
            start, stop, _ = run.indices(self.shape[-2])
            for layer, count, end in zip(
                self.layers, self.outputs, accumulate(self.outputs), strict=True
            ):
                if start < end and stop > (first := end - count):
                    layers.append(layer)
                    cuts.append(slice(max(start - first, 0), min(stop, end) - first))
        stacked = "E" in self.axes
        if self.checkpoint is None:
            front = (experts,) if stacked else ()
            parts = [layer[*front, cut, columns] for layer, cut in zip(layers, cuts, strict=True)]
            return pack(parts, device=self.device)
        return self.checkpoint.pack(
            layers,
            experts=experts if stacked else None,
            rows=cuts,
            columns=columns,
            format=self.format,
            device=self.device or "cpu",
        )

    def bias(self, *, experts: slice = ALL, rows: Sequence[slice] = (ALL,)) -> Tensor | None:
        """Cut the given bias, or else the checkpoint's, as `pack` cuts the weight."""
        given = self.given_bias
        whole = self._stored_bias() if given is None else as_tensor(given)
        if whole is None:
            return None
        if whole.shape != self.shape[:-1]:
            raise ValueError(
                f"the bias of {self.name} has shape {tuple(whole.shape)}, but must have "
                f"{self.shape[:-1]}, that of the whole layer"
            )
        values = whole.detach()[experts]
        local = torch.cat([values[..., run] for run in rows], -1)
        return torch.nn.Parameter(
            local, isinstance(given, torch.nn.Parameter) and given.requires_grad
        )

    def _stored_bias(self) -> Tensor | None:
        if self.checkpoint is None:
            return None
        stored = [self.checkpoint.bias(layer) for layer in self.layers]
        if all(bias is None for bias in stored):
            return None
        pieces = [
            torch.zeros(shape[:-1]) if bias is None else as_tensor(bias)
            for bias, shape in zip(stored, self.shapes, strict=True)
        ]
        return torch.cat(pieces, -1)
