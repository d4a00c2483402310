"""Each operator, and the fake that tells the compiler the shape of its result."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

import nibblas

from . import _direct
from ._handles import weight_of

P = ParamSpec("P")
R = TypeVar("R")


def _without_tangents(function: Callable[P, R]) -> Callable[P, R]:
    """PyTorch would take a custom operator's forward derivative to be zero, and say nothing."""

    @wraps(function)
    def checked(*arguments: P.args, **options: P.kwargs) -> R:
        if forward_ad._current_level >= 0:
            raise NotImplementedError("nibblas has no forward-mode derivatives; use backward()")
        return function(*arguments, **options)

    return checked


def operator(function: Callable[P, R], *tags: torch.Tag) -> Callable[P, R]:
    """Register a function as nibblas::<its name>, keeping its type and docstring."""
    name = f"nibblas::{function.__name__}"
    registered = torch.library.custom_op(
        name, _without_tangents(function), mutates_args=(), tags=tags
    )
    registered.__doc__ = function.__doc__
    return registered


def fake(name: str) -> Callable[[Callable[..., Any]], object]:
    return lambda shapes: torch.library.register_fake(f"nibblas::{name}", _without_tangents(shapes))


def _choice(name: str) -> Any:
    """A schema has no Literal. The function that takes the name checks it."""
    return name


@operator
def matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`nibblas.matmul`, with gradients for `x` and `bias`."""
    return _direct.matmul(x, weight_of(weight), bias, precision, out_dtype)


@fake("matmul")
def _(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=out_dtype)


@operator
def mlp(
    x: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    precision: str = "accurate",
    alpha: float | None = None,
    limit: float | None = None,
    beta: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A gated MLP in one call, with no gradient. Without `gate`, `up` is like `moe`'s gate_up."""
    first = None if gate is None else weight_of(gate)
    rest = gate_bias, up_bias, down_bias, activation, precision, alpha, limit, beta, out_dtype
    return _direct.mlp(x, first, weight_of(up), weight_of(down), *rest)


@fake("mlp")
def _(x: Tensor, gate: Tensor | None, up: Tensor, down: Tensor, *options: object) -> Tensor:
    dtype = next((option for option in options if isinstance(option, torch.dtype)), None)
    return x.new_empty((*x.shape[:-1], down.shape[-2]), dtype=dtype)


@operator
def gather_rows(embedding: Tensor, ids: Tensor, out_dtype: torch.dtype) -> Tensor:
    """`nibblas.gather_rows`."""
    return nibblas.gather_rows(weight_of(embedding), ids, out_dtype=out_dtype)


@fake("gather_rows")
def _(embedding: Tensor, ids: Tensor, out_dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, embedding.shape[-1]), dtype=out_dtype)


@operator
def matmul_experts(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`nibblas.matmul_experts`."""
    return nibblas.matmul_experts(
        x, weight_of(weight), ids, bias, _choice(precision), out_dtype=out_dtype
    )


@fake("matmul_experts")
def _(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    precision: str = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return x.new_empty((*ids.shape, weight.shape[-2]), dtype=out_dtype)


@operator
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


@fake("moe")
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
    return x.new_empty((*x.shape[:-1], down.shape[-2]), dtype=out_dtype)


@operator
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


@fake("route")
def _(logits: Tensor, top_k: int, *options: object) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@operator
def repeat_heads(x: Tensor, heads: int, order: str = "tiled") -> Tensor:
    """`nibblas.repeat_heads`, with a gradient."""
    return nibblas.repeat_heads(x, heads, _choice(order))


@fake("repeat_heads")
def _(x: Tensor, heads: int, order: str = "tiled") -> Tensor:
    return x.new_empty((*x.shape[:-2], heads, x.shape[-1]))
