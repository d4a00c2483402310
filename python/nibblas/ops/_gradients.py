"""The operators' derivatives, and the refusal of those that nibblas lacks."""

from typing import Any

import torch
from torch import Tensor
from torch.library import register_autograd

import nibblas

from .. import _core
from .._arrays import matrix
from .._devices import CPU
from ._floats import float_product
from ._handles import weight_of
from ._operators import fake, operator

_STRIP_INPUTS = 256


def _transposed_strip(weight: nibblas.Weight, first: int, count: int) -> Tensor:
    """Return `count` rows of W^T in float32."""
    outputs, inputs = weight.shape
    if weight.device == CPU:
        strip = torch.empty(count, outputs, dtype=torch.float32, device=CPU)
        _core.unpack_transposed(weight._handle, first, matrix(strip.numpy()))
        return strip
    # A GPU cannot unpack, but rows of the identity read the same values out.
    identity = torch.zeros(count, inputs, dtype=torch.float16, device=weight.device)
    identity.diagonal(first).fill_(1)
    return nibblas.matmul(identity, weight, out_dtype=torch.float32)


@operator
def matmul_backward(grad: Tensor, weight: Tensor) -> Tensor:
    """Return grad W in float32. The kernels only sum along K, so W is expanded, strip by strip."""
    packed, (outputs, inputs) = weight_of(weight), weight.shape
    rows = grad.reshape(-1, outputs).float().contiguous()
    result = rows.new_empty((len(rows), inputs))
    for first in range(0, inputs, _STRIP_INPUTS):
        strip = _transposed_strip(packed, first, min(_STRIP_INPUTS, inputs - first))
        result[:, first : first + len(strip)] = float_product(rows, strip)
    return result.view(*grad.shape[:-1], inputs)


@fake("matmul_backward")
def _(grad: Tensor, weight: Tensor) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], weight.shape[-1]), dtype=torch.float32)


def _keep_for_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, bias, *_ = inputs
    ctx.save_for_backward(weight)
    ctx.bias_shape = None if bias is None else bias.shape


def _matmul_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd casts each gradient to the dtype of its input.
    x_grad = matmul_backward(grad, *ctx.saved_tensors) if ctx.needs_input_grad[0] else None
    wants_bias = ctx.bias_shape is not None and ctx.needs_input_grad[2]
    bias_grad = grad.float().sum_to_size(ctx.bias_shape) if wants_bias else None
    return x_grad, None, bias_grad, None, None


def _keep_for_repeat_heads(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, ctx.order = inputs
    ctx.source_heads = x.shape[-2]


def _repeat_heads_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.order == "tiled":
        return torch.unflatten(grad, -2, (-1, ctx.source_heads)).sum(-3), None, None
    return torch.unflatten(grad, -2, (ctx.source_heads, -1)).sum(-2), None, None


register_autograd("nibblas::matmul", _matmul_gradients, setup_context=_keep_for_matmul)
register_autograd(
    "nibblas::repeat_heads", _repeat_heads_gradients, setup_context=_keep_for_repeat_heads
)


# The compiler traces the backward pass before the forward one runs. As an operator, the refusal
# waits until a gradient is really asked for.
@operator
def refuse_gradient(grad: Tensor, shape: list[int], name: str) -> Tensor:
    raise NotImplementedError(f"nibblas.{name} has no gradient: detach its inputs to go without")


@fake("refuse_gradient")
def _(grad: Tensor, shape: list[int], name: str) -> Tensor:
    return grad.new_empty(shape)


def _register_refusal(name: str) -> None:
    def keep(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.shapes = [
            x.shape if isinstance(x, Tensor) and x.requires_grad else None for x in inputs
        ]

    def gradients(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(
            None if shape is None else refuse_gradient(grads[-1], shape, name)
            for shape in ctx.shapes
        )

    register_autograd(f"nibblas::{name}", gradients, setup_context=keep)


_register_refusal("matmul_experts")
_register_refusal("moe")
_register_refusal("route")
