"""Llama 4's experts, which lack transformers' common interface: each is handed every token."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def is_experts(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def _gate(activation: torch.nn.Module, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return up * activation(gate)  # type: ignore[no-any-return]


def with_interface(module: Any) -> Any:
    """Give Llama 4's experts the attributes that describe all others. Other modules are left."""
    if is_experts(module):
        module.has_gate, module.has_bias, module.is_transposed = True, False, True
        module.is_concatenated, module._apply_gate = True, partial(_gate, module.act_fn)
    return module


class EveryToken(torch.nn.Module):
    """Takes [E * T, H], where a token is zeros for each expert that it did not choose."""

    def __init__(self, experts: torch.nn.Module, count: int) -> None:
        super().__init__()
        self.experts, self.num_experts = experts, count

    def forward(self, x: Tensor) -> Tensor:
        owners = torch.arange(self.num_experts, device=x.device, dtype=torch.int32)
        owners = owners.repeat_interleave(len(x) // self.num_experts)
        ids = torch.where(x.any(-1), owners, -1)[:, None]  # zeros would give zeros: skip them
        y: Tensor = self.experts(x, ids, torch.ones_like(ids, dtype=torch.float32))
        return y
