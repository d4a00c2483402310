"""Experts that `nibblas.moe` cannot run in one call, as a product for each projection.

Their gate and up differ in format or act-order, or the model has its own code between the products.
"""

from typing import Any

import torch
from torch import Tensor

from .. import Weight, ops
from .._matmul import Precision
from ..nn._module import PackedModule, as_bias, autocast


class StepwiseExperts(PackedModule):
    """Follows transformers' common interface, with the steps of `original`, which has no weights.

    Args:
        weights, biases: By role: gate_up, or gate and up, or up alone; and down.
    """

    def __init__(
        self,
        original: Any,
        weights: dict[str, Weight],
        biases: dict[str, Tensor | None],
        precision: Precision,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(precision)
        self.original, self._roles = original, list(weights)
        for role, weight in weights.items():
            self._hold(role, weight, "ENK", dtype)
            self.register_parameter(f"{role}_bias", as_bias(role, biases[role], weight))

    def _product(self, role: str, x: Tensor, ids: Tensor) -> Tensor:
        bias = getattr(self, f"{role}_bias")
        return ops.matmul_experts(autocast(x), self._handle(role), ids, bias, self.precision)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        original = self.original
        parts = [self._product(role, x, ids) for role in self._roles if role != "down"]
        if not original.has_gate:
            inner = original.act_fn(parts[0].flatten(0, -2))
        else:
            both = torch.stack(parts, -2 if original.is_concatenated else -1).flatten(-2)
            inner = original._apply_gate(both.flatten(0, -2))
        y = self._product("down", inner.unflatten(0, ids.shape), ids)
        if getattr(original, "has_post_expert_norm", False):
            y = original._apply_post_expert_norm(y.flatten(0, -2), ids.flatten()).view(y.shape)
        return (y.float() * weights[..., None]).sum(-2).to(x.dtype)
