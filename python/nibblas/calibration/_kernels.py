"""PyTorch's operators, with the library's kernels in place of those that are slower on a CPU."""

from typing import Any

import torch
from torch import Tensor

from .. import Weight, matmul, pack, quantize
from ..ops._attention import causal_attention

aten = torch.ops.aten
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def is_quicker_packed(weight: Tensor) -> bool:
    """Products in `fast` beat PyTorch's float ones, unless those run on matrix units."""
    return weight.is_cpu and not torch.cpu.get_capabilities().get("amx_bf16")


def in_8_bits(weight: Tensor) -> Weight:
    """For the products that feed the regression, which is far noisier than that."""
    return pack(quantize(weight.contiguous(), "int8-g128"))


def run(operator: Any, args: Any, kwargs: dict[str, Any], packed: Weight | None = None) -> Any:
    """Nothing that has a gradient may come here. `packed` is the weight of a product."""
    if packed is not None and operator is aten.mm.default:
        return matmul(args[0], packed, precision="fast")
    if operator is _ATTENTION and (results := _attend(*args, **kwargs)):
        return results
    return operator(*args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    """The second result is only for a backward pass, and so is left empty."""
    if dropout_p or not is_causal or attn_mask is not None or query.shape[2] != key.shape[2]:
        return None
    output = causal_attention(query, key, value, scale or query.shape[3] ** -0.5)
    return None if output is None else (output.transpose(1, 2), query.new_empty(0))
