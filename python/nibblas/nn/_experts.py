"""The mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._matmul import Precision
from .._moe import Activation, moe
from ._eager import is_unobserved, wants_gradient
from ._module import Packable, PackedModule, Values, as_bias, as_weight, autocast
from ._tensor import PackedTensor


class Experts(PackedModule):
    """A layer of packed experts: `nibblas.moe` as a module. It has no gradient.

    Args:
        gate_up: [E, 2I, H]: packed, or what `nibblas.pack` takes, such as `[gate, up]`.
        down: [E, H, I], likewise.
        dtype: What `gate_up.dtype` and `down.dtype` report; by default, PyTorch's default dtype.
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
        gate_up, down = as_weight("gate_up", gate_up, "ENK"), as_weight("down", down, "ENK")
        super().__init__({"gate_up": gate_up, "down": down}, precision, dtype)
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        self.activation: Activation = activation
        self.alpha, self.limit, self.beta = alpha, limit, beta
        self.interleaved, self.weight_on_input = interleaved, weight_on_input
        self.register_parameter("gate_up_bias", as_bias("gate_up_bias", gate_up_bias, gate_up))
        self.register_parameter("down_bias", as_bias("down_bias", down_bias, down))
        if expert_map is not None:
            expert_map = torch.as_tensor(expert_map, device=self.down.device)
        self.register_buffer("expert_map", expert_map, persistent=False)

        # A call without tokens has the library check the shapes and options now.
        x = torch.empty(0, gate_up.shape[-1], dtype=torch.float16, device=self.down.device)
        ids = x.new_empty((0, 1), dtype=torch.int32)
        with torch.no_grad():
            moe(x, gate_up, down, ids, ids.float(), **self._options())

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
        options["out_dtype"] = out_dtype
        biases = options["gate_up_bias"], options["down_bias"]
        if is_unobserved(x) and not wants_gradient(x, weights, *biases):
            return moe(x, self.gate_up.packed, self.down.packed, ids, weights, **options)
        handles = self._handle("gate_up"), self._handle("down")
        return ops.moe(autocast(x), *handles, ids, weights, **options)

    def extra_repr(self) -> str:
        formats = dict.fromkeys([self.gate_up.packed.format, self.down.packed.format])
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, activation={self.activation}, "
            f"format={'+'.join(formats)}, precision={self.precision}"
        )
