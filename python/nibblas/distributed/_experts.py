"""Layers of experts, split by expert or within each."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .._checkpoint import Checkpoint
from ..nn import Experts
from ..nn._module import Values, autocast
from ._collectives import Group, add_up, share
from ._shards import Device, Source, Whole, shard


class _ParallelExperts(torch.nn.Module):
    def __init__(
        self,
        gate_up: Whole,
        down: Whole,
        *,
        gate_up_bias: Values | None = None,
        down_bias: Values | None = None,
        checkpoint: Checkpoint | None = None,
        group: Group = None,
        format: str | None = None,
        device: Device = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.group = group
        first = Source("gate_up", gate_up, gate_up_bias, "ENK", checkpoint, format, device)
        second = Source("down", down, down_bias, "ENK", checkpoint, format, device)
        experts, _, intermediate = second.shape
        projections = 1 if options.get("activation") == "relu2" else 2
        if first.shape[:2] != (experts, projections * intermediate):  # or the cuts would hide it
            raise ValueError(f"gate_up has shape {first.shape}, unfit for down's {second.shape}")
        self.local = self._own_part(first, second, options)

    def _own_part(self, gate_up: Source, down: Source, options: dict[str, Any]) -> Experts:
        raise NotImplementedError

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """As `nibblas.nn.Experts`. Every rank passes the same tokens, and gets the whole result."""
        x = autocast(x)
        x, weights = share(x, self.group), share(weights, self.group)
        return add_up(self.local(x, ids, weights, out_dtype=torch.float32), self.group).to(x.dtype)


class ExpertParallelExperts(_ParallelExperts):
    """A layer in which each rank holds some of the experts. Ids count through all of them.

    Args:
        gate_up: The whole stack [E, 2I, H]: a Quantized, or a layer's name in `checkpoint`, or a
            list of gate and up.
        down: The whole stack [E, H, I].
        gate_up_bias, down_bias: The whole biases; by default the checkpoint's, if it has them.
        checkpoint, group, format, device: As for `ColumnParallelLinear`.
        options: Those of `nibblas.nn.Experts`, except `expert_map`.

    Attributes:
        local: This rank's experts, as a `nibblas.nn.Experts`.
    """

    def _own_part(self, gate_up: Source, down: Source, options: dict[str, Any]) -> Experts:
        own = shard(down.shape[0], self.group)
        expert_map = np.full(down.shape[0], -1, np.int32)
        expert_map[own] = range(own.stop - own.start)
        return Experts(
            gate_up.pack(experts=own),
            down.pack(experts=own),
            gate_up_bias=gate_up.bias(experts=own),
            down_bias=down.bias(experts=own),
            expert_map=expert_map,
            **options,
        )


class TensorParallelExperts(_ParallelExperts):
    """A layer in which each rank holds a slice of every expert's intermediate size.

    It takes the arguments of `ExpertParallelExperts`, and keeps the ranks evenly loaded however
    few the tokens are.
    """

    def _own_part(self, gate_up: Source, down: Source, options: dict[str, Any]) -> Experts:
        outputs, intermediate = gate_up.shape[1], down.shape[2]
        projections = outputs // intermediate
        if options.get("interleaved"):
            rows = gate_up.own_rows([outputs], self.group, multiple_of=projections)
        else:
            rows = gate_up.own_rows([intermediate] * projections, self.group)
        down_bias = down.bias()  # on every rank, so that all of them refuse a bad one
        return Experts(
            gate_up.pack(rows=rows),
            down.pack(columns=shard(intermediate, self.group)),
            gate_up_bias=gate_up.bias(rows=rows),
            down_bias=down_bias if dist.get_rank(self.group) == 0 else None,
            **options,
        )
