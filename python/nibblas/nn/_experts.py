"""The mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor

from .._matmul import Precision
from .._moe import Activation
from . import functional
from ._module import Packable, PackedModule, Values, as_bias, format_of
from ._tensor import PackedTensor


class Experts(PackedModule):
    """A layer of packed experts: `nibblas.moe` as a module.

    Args:
        gate_up: [E, 2I, H]: packed, or what `nibblas.pack` takes, such as `[gate, up]`.
        down: [E, H, I], likewise.
        dtype: That of `gate_up` and `down`; by default, PyTorch's default dtype.
        gate_up_bias, down_bias, activation, precision, alpha, limit, beta, interleaved,
            expert_map, weight_on_input: As for `nibblas.moe`.
    """

    gate_up: PackedTensor
    down: PackedTensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    expert_map: Tensor | None

    def __init__(
        self,
        gate_up: Packable,
        down: Packable,
        *,
        gate_up_bias: Values | None = None,
        down_bias: Values | None = None,
        activation: Activation = "silu",
        precision: Precision = "accurate",
        alpha: float | None = None,
        limit: float | None = None,
        beta: float | None = None,
        interleaved: bool = False,
        expert_map: Values | None = None,
        weight_on_input: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(precision)
        self._hold("gate_up", gate_up, "ENK", dtype)
        self._hold("down", down, "ENK", dtype)
        self.num_experts, self.hidden_size, self.intermediate_size = self.down.shape
        self.activation: Activation = activation
        self.alpha, self.limit, self.beta = alpha, limit, beta
        self.interleaved, self.weight_on_input = interleaved, weight_on_input
        self.register_parameter("gate_up_bias", as_bias("gate_up_bias", gate_up_bias, self.gate_up))
        self.register_parameter("down_bias", as_bias("down_bias", down_bias, self.down))
        if expert_map is not None:
            expert_map = torch.as_tensor(expert_map, device=self.down.device)
        self.register_buffer("expert_map", expert_map, persistent=False)

        # A call without tokens has the library check the shapes and options now.
        x = torch.empty(0, self.gate_up.shape[-1], dtype=torch.float16, device=self.down.device)
        ids = x.new_empty((0, 1), dtype=torch.int32)
        with torch.no_grad():
            Experts.forward(self, x, ids, ids.float())

    def _options(self) -> dict[str, Any]:
        return {
            "activation": self.activation,
            "precision": self.precision,
            "alpha": self.alpha,
            "limit": self.limit,
            "beta": self.beta,
            "interleaved": self.interleaved,
            "gate_up_bias": self.gate_up_bias,
            "down_bias": self.down_bias,
            "expert_map": self.expert_map,
            "weight_on_input": self.weight_on_input,
        }

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """Take x [..., H] and the router's ids and weights [..., top_k] to [..., H]."""
        options = self._options()
        return functional.moe(
            x, self.gate_up, self.down, ids, weights, out_dtype=out_dtype, **options
        )

    def extra_repr(self) -> str:
        formats = dict.fromkeys([format_of(self.gate_up), format_of(self.down)])
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation}, "
            f"format={'+'.join(formats)}, precision={self.precision}"
        )
