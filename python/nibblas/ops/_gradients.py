"""The operators' derivatives. Autograd casts each gradient to the dtype of its input.

A handle is kept as an attribute, since a hook on saved tensors would copy it as if it had values.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.library import register_autograd

from ._backward import matmul_backward, matmul_experts_backward
from ._operators import matmul_experts
from ._steps import activate, local_ids

Gradients: TypeAlias = tuple[Tensor | None, ...]


def _with_pullback(
    function: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Compute a step again, and have autograd differentiate it."""
    if torch.is_grad_enabled():
        raise NotImplementedError("nibblas has no second derivatives; leave out create_graph")
    with torch.enable_grad():
        y = function(x := x.detach().float().requires_grad_())
    return y.detach(), lambda grad: torch.autograd.grad(y, x, grad)[0]


def _sum_by_expert(grad: Tensor, ids: Tensor, experts: int) -> Tensor:
    """The gradient of a bias [E, N]."""
    sums = grad.new_zeros((experts + 1, grad.shape[-1]), dtype=torch.float32)
    rows = grad.reshape(-1, grad.shape[-1]).float()
    return sums.index_add(0, local_ids(ids, experts).flatten(), rows)[:experts]


def _keep_for_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.weight, bias, ctx.precision, _ = inputs
    ctx.dtype = x.dtype
    ctx.bias_shape = bias.shape if bias is not None and bias.requires_grad else None


def _matmul_gradients(ctx: Any, grad: Tensor) -> Gradients:
    x_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = matmul_backward(grad, ctx.weight, ctx.precision, ctx.dtype)
    bias_grad = None if ctx.bias_shape is None else grad.float().sum_to_size(ctx.bias_shape)
    return x_grad, None, bias_grad, None, None


def _keep_for_experts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.weight, ids, bias, ctx.precision, _ = inputs
    ctx.save_for_backward(ids)
    ctx.is_per_token = x.ndim == ids.ndim
    ctx.wants_bias = bias is not None and bias.requires_grad


def _experts_gradients(ctx: Any, grad: Tensor) -> Gradients:
    (ids,), x_grad = ctx.saved_tensors, None
    if ctx.needs_input_grad[0]:
        x_grad = matmul_experts_backward(grad, ctx.weight, ids, ctx.precision)
        x_grad = x_grad.sum(-2) if ctx.is_per_token else x_grad
    bias_grad = _sum_by_expert(grad, ids, len(ctx.weight)) if ctx.wants_bias else None
    return x_grad, None, None, bias_grad, None, None


def _keep_for_moe(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.gate_up, ctx.down, ids, weights, activation, _, ctx.precision = inputs[:8]
    *constants, gate_up_bias, down_bias, expert_map, ctx.weight_on_input = inputs[8:]
    ctx.gating = activation, *constants
    ctx.save_for_backward(x, ids, weights, gate_up_bias, down_bias, expert_map)


def _moe_gradients(ctx: Any, grad: Tensor) -> Gradients:
    """The first product is computed again, since it is 2I * top_k floats for each token."""
    x, ids, weights, gate_up_bias, down_bias, expert_map = ctx.saved_tensors
    experts = len(ctx.down)
    ids = local_ids(ids, experts, expert_map)
    factors = torch.where(ids < experts, weights.float(), 0).unsqueeze(-1)
    gate_up = matmul_experts(x, ctx.gate_up, ids, gate_up_bias, ctx.precision, torch.float32)
    hidden, pull_back = _with_pullback(
        lambda values: activate(values, *ctx.gating),
        gate_up * factors if ctx.weight_on_input else gate_up,
    )
    slot_grad = grad.unsqueeze(-2).expand(*ids.shape, -1)
    hidden_grad = matmul_experts_backward(slot_grad, ctx.down, ids, ctx.precision)
    if ctx.weight_on_input:
        gate_up_grad = pull_back(hidden_grad)
        weights_grad = (gate_up_grad * gate_up).sum(-1)
        gate_up_grad = gate_up_grad * factors
    else:
        gate_up_grad = pull_back(hidden_grad * factors)
        weights_grad = (hidden_grad * hidden).sum(-1)
        if down_bias is not None:
            chosen = down_bias[ids.clamp(max=experts - 1)]
            weights_grad = weights_grad + (slot_grad.float() * chosen).sum(-1)
    weights_grad = torch.where(ids < experts, weights_grad, 0)

    x_grad = first_grad = second_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = matmul_experts_backward(gate_up_grad, ctx.gate_up, ids, ctx.precision).sum(-2)
    if gate_up_bias is not None and gate_up_bias.requires_grad:
        first_grad = _sum_by_expert(gate_up_grad, ids, experts)
    if down_bias is not None and down_bias.requires_grad:
        down_grad = slot_grad if ctx.weight_on_input else slot_grad * factors
        second_grad = _sum_by_expert(down_grad, ids, experts)
    return x_grad, None, None, None, weights_grad, *[None] * 7, first_grad, second_grad, None, None


def _keep_for_route(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, ctx.renormalize, ctx.scoring, *_, ctx.scaling_factor = inputs
    ctx.save_for_backward(logits, output[0])


def _route_gradients(ctx: Any, _: Tensor, grad: Tensor) -> Gradients:
    logits, ids = ctx.saved_tensors

    def weights(logits: Tensor) -> Tensor:
        is_softmax = ctx.scoring == "softmax"
        scores = logits.log_softmax(-1) if is_softmax else torch.nn.functional.logsigmoid(logits)
        chosen = scores.gather(-1, ids.long())
        return chosen.softmax(-1) if ctx.renormalize else chosen.exp()

    return _with_pullback(weights, logits)[1](grad * ctx.scaling_factor), *[None] * 7


def _keep_for_repeat_heads(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, ctx.order = inputs
    ctx.source_heads = x.shape[-2]


def _repeat_heads_gradients(ctx: Any, grad: Tensor) -> Gradients:
    if ctx.order == "tiled":
        return torch.unflatten(grad, -2, (-1, ctx.source_heads)).sum(-3), None, None
    return torch.unflatten(grad, -2, (ctx.source_heads, -1)).sum(-2), None, None


register_autograd("nibblas::matmul", _matmul_gradients, setup_context=_keep_for_matmul)
register_autograd("nibblas::matmul_experts", _experts_gradients, setup_context=_keep_for_experts)
register_autograd("nibblas::moe", _moe_gradients, setup_context=_keep_for_moe)
register_autograd("nibblas::route", _route_gradients, setup_context=_keep_for_route)
register_autograd(
    "nibblas::repeat_heads", _repeat_heads_gradients, setup_context=_keep_for_repeat_heads
)
