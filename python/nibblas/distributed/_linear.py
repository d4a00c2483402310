"""Dense layers, split by outputs or by inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._checkpoint import Checkpoint
from .._matmul import Precision
from ..nn import Linear
from ..nn._module import Values, as_bias, autocast
from ._collectives import Group, add_up, gather, share
from ._shards import Device, Source, Whole, shard, shards


class ColumnParallelLinear(torch.nn.Module):
    """A linear layer whose outputs are split across ranks. Every rank passes the same input.

    Args:
        weight: The whole weight [N, K]: a Quantized, or a layer's name in `checkpoint`. Of a
            list, such as q, k and v, each rank takes a shard of every one.
        bias: The whole bias; by default the checkpoint's, if it has one.
        sections: The lengths of the projections within one fused weight, to be cut like a list.
        gather_output: Whether every rank returns all N outputs, instead of its own.
        multiple_of: As for `shard`.
        group: The process group; by default, all ranks.
        format: What to quantize a checkpoint's float layer to.
        device: Where the shard is packed.
        precision: As for `nibblas.matmul`.

    Attributes:
        local: This rank's shard, as a `nibblas.nn.Linear`.
        local_sections: The length of each projection in this rank's output.
    """

    def __init__(
        self,
        weight: Whole,
        bias: Values | None = None,
        *,
        checkpoint: Checkpoint | None = None,
        sections: Sequence[int] | None = None,
        gather_output: bool = False,
        multiple_of: int = 1,
        group: Group = None,
        format: str | None = None,
        device: Device = None,
        precision: Precision = "accurate",
    ) -> None:
        super().__init__()
        source = Source("weight", weight, bias, "NK", checkpoint, format, device)
        self.out_features, self.in_features = source.shape
        self.group, self.gather_output = group, gather_output
        sections = source.outputs if sections is None else sections
        rows = source.own_rows(sections, group, multiple_of)
        self.local = Linear(source.pack(rows=rows), source.bias(rows=rows), precision)
        self.local_sections = [run.stop - run.start for run in rows]
        self._widths = [
            [run.stop - run.start for run in shards(length, group, multiple_of)]
            for length in sections
        ]

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.local(share(x, self.group))
        if not self.gather_output:
            return y
        pieces = zip(y.split_with_sizes(self.local_sections, -1), self._widths, strict=True)
        return torch.cat([gather(piece, widths, self.group) for piece, widths in pieces], -1)


class RowParallelLinear(torch.nn.Module):
    """A linear layer whose inputs are split across ranks. Every rank returns the whole output.

    The partial sums are added in float32, then the bias, and the total is rounded once.

    Args:
        input_is_parallel: Whether each rank passes only its own inputs, as a
            `ColumnParallelLinear` with the same `multiple_of` returns them, instead of all K.
        weight, bias, checkpoint, multiple_of, group, format, device, precision: As for
            `ColumnParallelLinear`.

    Attributes:
        local: This rank's shard, as a `nibblas.nn.Linear` without the bias.
        inputs: The slice of K that it holds.
    """

    bias: Tensor | None

    def __init__(
        self,
        weight: Whole,
        bias: Values | None = None,
        *,
        checkpoint: Checkpoint | None = None,
        input_is_parallel: bool = True,
        multiple_of: int = 1,
        group: Group = None,
        format: str | None = None,
        device: Device = None,
        precision: Precision = "accurate",
    ) -> None:
        super().__init__()
        source = Source("weight", weight, bias, "NK", checkpoint, format, device)
        self.out_features, self.in_features = source.shape
        self.group, self.input_is_parallel = group, input_is_parallel
        self.inputs = shard(self.in_features, group, multiple_of)
        packed = source.pack(columns=self.inputs)
        self.local = Linear(packed, None, precision)
        self.register_parameter("bias", as_bias("bias", source.bias(), packed))

    def forward(self, x: Tensor) -> Tensor:
        x = autocast(x)
        if not self.input_is_parallel:
            if x.shape[-1] != self.in_features:  # or the slice would hide it
                raise ValueError(f"x has {x.shape[-1]} columns, but must have {self.in_features}")
            x = share(x, self.group)[..., self.inputs]
        y = add_up(self.local(x, out_dtype=torch.float32), self.group)
        return (y if self.bias is None else y + self.bias).to(x.dtype)
