"""A gated MLP as one call of the library, instead of three products and two passes over memory."""

import copy
from dataclasses import replace
from typing import Any

import torch

from .. import Weight, nn
from .._matmul import Precision
from . import _activations

_INPUTS = ("gate_proj", "up_proj"), ("gate_up_proj",)


class FusedMLP(torch.nn.Module):
    """down(activation(gate(x)) * up(x)), run as a single expert that every token chooses."""

    def __init__(
        self,
        gate_up: Weight,
        down: Weight,
        precision: Precision,
        dtype: torch.dtype,
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        stacks = (replace(weight, shape=(1, *weight.shape)) for weight in (gate_up, down))
        self.expert = nn.Experts(*stacks, precision=precision, dtype=dtype, **options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        slots = (*x.shape[:-1], 1)
        ids, weights = x.new_zeros(slots, dtype=torch.int32), x.new_ones(slots, dtype=torch.float32)
        y: torch.Tensor = self.expert(x, ids, weights)
        return y


def recognize(module: torch.nn.Module) -> tuple[tuple[str, ...], dict[str, Any]] | None:
    """If the module is a plain gated MLP, return its input projections and `moe`'s options."""
    children = module._modules
    inputs = next((names for names in _INPUTS if all(name in children for name in names)), None)
    if inputs is None or "down_proj" not in children:
        return None
    projections = (*inputs, "down_proj")
    if set(module.state_dict()) != {f"{name}.weight" for name in projections}:
        return None
    if any(type(children[name]) is not torch.nn.Linear for name in projections):
        return None

    # With projections that pass their input on, what remains of the module is its activation.
    shell = copy.copy(module)
    shell._modules = {name: child for name, child in children.items() if name not in projections}
    vars(shell).update(
        gate_proj=lambda x: x.chunk(2, -1)[0],
        up_proj=lambda x: x.chunk(2, -1)[1],
        gate_up_proj=lambda x: x,
        down_proj=lambda x: x,
    )
    options = _activations.gated(shell.forward, module)
    return None if options is None else (inputs, options)
