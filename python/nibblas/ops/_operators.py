"""Each operator, and the fake that tells the compiler the shape of its result."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.library import custom_op

import nibblas

from ._handles import weight_of


def _refuse_tangents() -> None:
    """PyTorch takes a custom operator's forward derivative to be zero, and says nothing."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError("nibblas has no forward-mode derivatives; use backward()")


def _choice(name: str) -> Any:
    """A schema has no Literal. The function that takes the name checks it."""
    return cast(Any, name)


@custom_op("nibblas::matmul", mutates_args=())
def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`nibblas.matmul`, with gradients for `x` and `bias`."""
    _refuse_tangents()
    return nibblas.matmul(x, weight_of(weight), bias, _choice(precision), out_dtype=out_dtype)


@matmul.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    _refuse_tangents()
    return x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=out_dtype)


@custom_op("nibblas::matmul_experts", mutates_args=())
def matmul_experts(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`nibblas.matmul_experts`."""
    _refuse_tangents()
    return nibblas.matmul_experts(
        x, weight_of(weight), ids, bias, _choice(precision), out_dtype=out_dtype
    )


@matmul_experts.register_fake
def _(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    _refuse_tangents()
    return x.new_empty((*ids.shape, weight.shape[-2]), dtype=out_dtype)


@custom_op("nibblas::moe", mutates_args=())
def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    precision: str = "accurate",
    alpha: float | None = None,
    limit: float | None = None,
    beta: float | None = None,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    """`nibblas.moe`."""
    _refuse_tangents()
    return nibblas.moe(
        x,
        weight_of(gate_up),
        weight_of(down),
        ids,
        weights,
        _choice(activation),
        precision=_choice(precision),
        alpha=alpha,
        limit=limit,
        beta=beta,
        interleaved=interleaved,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        expert_map=expert_map,
        weight_on_input=weight_on_input,
        out_dtype=out_dtype,
    )


@moe.register_fake
def _(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    *options: object,
) -> Tensor:
    _refuse_tangents()
    return x.new_empty((*x.shape[:-1], down.shape[-2]), dtype=out_dtype)


@custom_op("nibblas::route", mutates_args=())
def route(
    logits: Tensor,
    top_k: int,
    renormalize: bool = True,
    scoring: str = "softmax",
    correction_bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scaling_factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`nibblas.route`."""
    _refuse_tangents()
    return nibblas.route(
        logits,
        top_k,
        renormalize,
        scoring=_choice(scoring),
        correction_bias=correction_bias,
        groups=groups,
        top_groups=top_groups,
        scaling_factor=scaling_factor,
    )


@route.register_fake
def _(logits: Tensor, top_k: int, *options: object) -> tuple[Tensor, Tensor]:
    _refuse_tangents()
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@custom_op("nibblas::repeat_heads", mutates_args=())
def repeat_heads(x: Tensor, heads: int, order: str = "tiled") -> Tensor:
    """`nibblas.repeat_heads`, with a gradient."""
    _refuse_tangents()
    return nibblas.repeat_heads(x, heads, _choice(order))


@repeat_heads.register_fake
def _(x: Tensor, heads: int, order: str = "tiled") -> Tensor:
    _refuse_tangents()
    return x.new_empty((*x.shape[:-2], heads, x.shape[-1]))
