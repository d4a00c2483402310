"""The dense layer."""

from typing import Self

import torch
from torch import Tensor

from .._matmul import Precision
from .._quantize import quantize
from .._weight import pack
from . import functional
from ._module import Packable, PackedModule, Values, as_bias, format_of
from ._tensor import PackedTensor


class Linear(PackedModule, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight is packed and frozen. Gradients reach the input and bias.

    Args:
        weight: [N, K]: packed, or what `nibblas.pack` takes.
        bias: [N]. It is frozen too, unless it is a Parameter.
        precision: As for `nibblas.matmul`.
        dtype: That of `weight`; by default, PyTorch's default dtype.
    """

    weight: PackedTensor

    def __init__(
        self,
        weight: Packable,
        bias: Values | None = None,
        precision: Precision = "accurate",
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(precision)
        self._hold("weight", weight, "NK", dtype)
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", as_bias("bias", bias, self.weight))

    @classmethod
    def from_linear(
        cls,
        module: torch.nn.Linear,
        format: str,
        precision: Precision = "accurate",
        *,
        rounding: str | None = None,
    ) -> Self:
        """Quantize a float layer on its own device, and share its bias."""
        if not isinstance(module, torch.nn.Linear) or isinstance(module.weight, PackedTensor):
            raise ValueError(f"module is {module!r}, but must be a float torch.nn.Linear")
        weight = module.weight.detach()
        packed = pack(quantize(weight.cpu(), format, rounding=rounding), device=weight.device)
        return cls(packed, module.bias, precision, dtype=weight.dtype).train(module.training)

    def forward(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """Return input W^T + bias, in the dtype of the input unless `out_dtype` is given."""
        return functional.linear(input, self.weight, self.bias, self.precision, out_dtype)

    def extra_repr(self) -> str:
        format = format_of(self.weight)
        return f"{super().extra_repr()}, format={format}, precision={self.precision}"
