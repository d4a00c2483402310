"""What lies between the products of an MLP or of experts, in PyTorch's own operations."""

import torch
from torch import Tensor
from torch.nn import functional

from .._moe import GPT_OSS_SWIGLU


def gated(
    gate: Tensor,
    up: Tensor,
    activation: str,
    alpha: float | None,
    limit: float | None,
    beta: float | None,
) -> Tensor:
    if activation == "silu":
        return functional.silu(gate) * up
    if activation in ("gelu", "gelu_tanh"):
        return functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    if activation != "clamped_swiglu":
        raise ValueError(f"activation is {activation!r}, which is not one with a gate")
    given = zip((alpha, limit, beta), GPT_OSS_SWIGLU.values(), strict=True)
    alpha, limit, beta = (default if value is None else value for value, default in given)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def activate(
    gate_up: Tensor,
    activation: str,
    alpha: float | None,
    limit: float | None,
    beta: float | None,
    interleaved: bool,
) -> Tensor:
    if activation == "relu2":
        return functional.relu(gate_up).square()
    gate, up = (gate_up[..., 0::2], gate_up[..., 1::2]) if interleaved else gate_up.chunk(2, -1)
    return gated(gate, up, activation, alpha, limit, beta)


def local_ids(ids: Tensor, experts: int, expert_map: Tensor | None = None) -> Tensor:
    """Each slot's expert, or `experts` for a slot that is skipped."""
    ids = ids.long()
    if expert_map is not None:
        mapped = torch.cat([expert_map.long(), ids.new_full((1,), -1)])
        ids = mapped[local_ids(ids, len(expert_map))]
    return torch.where((ids >= 0) & (ids < experts), ids, experts)


def slots_by_expert(ids: Tensor, experts: int) -> list[tuple[int, Tensor]]:
    """Each chosen expert, with its places among the flattened ids. This waits for a GPU."""
    flat = local_ids(ids, experts).flatten()
    counts = torch.bincount(flat, minlength=experts + 1).tolist()
    places = flat.argsort(stable=True).split_with_sizes(counts)
    return [(expert, places[expert]) for expert in range(experts) if counts[expert]]
