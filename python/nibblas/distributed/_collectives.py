"""Collectives with gradients, for a model in which every rank computes the same loss."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = dist.ProcessGroup | None


def _all_reduce(x: Tensor, group: Group) -> Tensor:
    total = x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(grad, ctx.group), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Group) -> Tensor:
        return _all_reduce(partial, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, piece: Tensor, widths: Sequence[int], group: Group) -> Tensor:
        ctx.start, ctx.width = sum(widths[: dist.get_rank(group)]), piece.shape[-1]
        padded = torch.nn.functional.pad(piece, (0, max(widths) - ctx.width))  # gloo needs one size
        pieces = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(pieces, padded, group=group)
        return torch.cat([p[..., :width] for p, width in zip(pieces, widths, strict=True)], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.narrow(-1, ctx.start, ctx.width), None, None


def share(x: Tensor, group: Group) -> Tensor:
    """Mark an input that every rank holds and uses a part of, so that its gradients add up."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return x
    shared: Tensor = _Share.apply(x, group)
    return shared


def add_up(partial: Tensor, group: Group) -> Tensor:
    """Sum float32 partial results over the ranks, perhaps in place."""
    if not partial.requires_grad:
        dist.all_reduce(partial, group=group)
        return partial
    total: Tensor = _Sum.apply(partial, group)
    return total


def gather(piece: Tensor, widths: Sequence[int], group: Group) -> Tensor:
    """Join the ranks' pieces along the last axis."""
    whole: Tensor = _Gather.apply(piece, widths, group)
    return whole
