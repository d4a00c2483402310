"""The dense layer."""

from typing import Self

import torch
from torch import Tensor

from .. import ops
from .._matmul import Precision
from .._quantize import quantize
from .._weight import pack
from . import _eager
from ._module import Packable, PackedModule, Values, as_bias, as_weight, autocast
from ._tensor import PackedTensor


class Linear(PackedModule, torch.nn.Linear):
    """A `torch.nn.Linear` whose weight is packed and frozen. Gradients reach the input and bias.

    Args:
        weight: [N, K]: packed, or what `nibblas.pack` takes.
        bias: [N]. It is frozen too, unless it is a Parameter.
        precision: As for `nibblas.matmul`.
        dtype: What `weight.dtype` reports; by default, PyTorch's default dtype.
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
        packed = as_weight("weight", weight, axes="NK")
        super().__init__({"weight": packed}, precision, dtype)
        self.out_features, self.in_features = packed.shape
        self.register_parameter("bias", as_bias("bias", bias, packed))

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
        if not isinstance(module, torch.nn.Linear) or isinstance(module, Linear):
            raise ValueError(f"module is {module!r}, but must be a float torch.nn.Linear")
        weight = module.weight.detach()
        packed = pack(quantize(weight.cpu(), format, rounding=rounding), device=weight.device)
        return cls(packed, module.bias, precision, dtype=weight.dtype).train(module.training)

    def forward(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        """Return input W^T + bias, in the dtype of the input unless `out_dtype` is given."""
        bias = self.bias
        if _eager.is_unobserved(input) and not _eager.wants_gradient(input, bias):
            return _eager.matmul(input, self.weight.packed, bias, self.precision, out_dtype)
        return ops.matmul(autocast(input), self._handle("weight"), bias, self.precision, out_dtype)

    def extra_repr(self) -> str:
        format = self.weight.packed.format
        return f"{super().extra_repr()}, format={format}, precision={self.precision}"
