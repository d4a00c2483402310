"""Causal attention on the CPU, by the tensors' addresses. It has no gradient."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ._direct import FLOATS


def vectors(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), FLOATS[x.dtype], x.shape, x.stride()


def additive(mask: Tensor, dtype: torch.dtype, hidden: float) -> Tensor:
    if mask.dtype != torch.bool:
        return mask.to(dtype).contiguous()
    return torch.full(mask.shape, hidden, dtype=dtype, device=mask.device).masked_fill_(mask, 0)


def _is_readable(x: Tensor) -> bool:
    strides = x.stride()
    return (
        type(x) is Tensor
        and x.is_cpu
        and x.dtype in FLOATS
        and strides[3] == 1
        and 0 not in strides
    )


def causal_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """Return [batch, tokens, heads, size], or None if the library cannot take these arguments.

    The first three are [batch, heads, tokens, size]. A mask takes the place of the causal one.
    """
    (batch, heads, tokens, _), keys = query.shape, key.shape[2]
    if not (
        all(map(_is_readable, (query, key, value)))
        and 0 < batch == len(key) == len(value)
        and (sinks is None or (sinks.is_cpu and sinks.shape == (heads,)))
        and (
            mask is None
            or (mask.is_cpu and len(mask) in (1, batch) and mask.shape[1:] == (1, tokens, keys))
        )
    ):
        return None
    output = query.new_empty(batch, tokens, heads, value.shape[3])
    mask = None if mask is None else additive(mask, torch.float32, -math.inf)
    sinks = None if sinks is None else sinks.float().contiguous()
    q, k, v, y = map(vectors, (query, key, value, output.transpose(1, 2)))
    hidden = None if mask is None else vectors(mask)
    _core.attend(q, k, v, y, hidden, 0 if sinks is None else sinks.data_ptr(), scale)
    return output
