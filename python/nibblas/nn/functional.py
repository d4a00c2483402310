"""The layers as functions of their weights, which may be packed or plain floats.

Each calls the library directly where it can, and through an operator where autograd or the
compiler must see it. On a GPU, float32 activations are multiplied as bfloat16.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _moe, ops
from .._matmul import Precision
from .._moe import Activation
from ..ops import _direct, _operators
from ..ops._steps import activate, gated, local_ids, slots_by_expert
from ._contents import Contents, as_operand
from ._eager import wants_gradient
from ._tensor import contents_of

__all__ = ["embedding", "linear", "matmul_experts", "mlp", "moe", "projections"]

embedding = functional.embedding


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    precision: Precision = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return x W^T + bias, in the dtype of x unless `out_dtype` is given."""
    if (contents := contents_of(weight)) is not None:
        return contents.linear(x, bias, precision, out_dtype)
    y = functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    return y if out_dtype is None else y.to(out_dtype)


def _fused_run(weights: Sequence[Tensor]) -> list[Contents]:
    """The contents of the first weights, if together they are one packed weight."""
    run: list[Contents] = []
    end = 0
    for weight in weights:
        contents = contents_of(weight)
        if contents is None or contents.start != end:
            break
        if run and contents.packed is not run[0].packed:
            break
        run.append(contents)
        if (end := contents.stop) == contents.outputs:
            return run
    return []


def _fused_bias(run: Sequence[Contents], biases: Sequence[Tensor | None]) -> Tensor | None:
    for given in biases:
        if given is not None:
            pairs = zip(run, biases, strict=True)
            return torch.cat([given.new_zeros(c.shape[0]) if b is None else b for c, b in pairs])
    return None


def projections(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    precision: Precision = "accurate",
) -> tuple[Tensor, ...]:
    """`linear` for each weight. Those that `Projections` has fused take a single product."""
    results: list[Tensor] = []
    while (done := len(results)) < len(weights):
        if len(run := _fused_run(weights[done:])) > 1:
            y = run[0].product(x, _fused_bias(run, biases[done : done + len(run)]), precision, None)
            results += y.split_with_sizes([contents.shape[0] for contents in run], -1)
        else:
            results.append(linear(x, weights[done], biases[done], precision))
    return tuple(results)


def _whole_weights(
    gate: Tensor | None, up: Tensor, down: Tensor
) -> tuple[Contents | None, Contents, Contents] | None:
    """The weights for one call of the library, which takes a fused gate and up as its `up`."""
    first = None if gate is None else contents_of(gate)
    second, last = contents_of(up), contents_of(down)
    if second is None or last is None or not last.is_whole:
        return None
    if second.is_whole and (gate is None or (first is not None and first.is_whole)):
        return first, second, last
    if first is None or first.packed is not second.packed or first.start:
        return None
    return (
        (None, second, last)
        if first.stop == second.start == second.shape[0] == second.outputs / 2
        else None
    )


def mlp(
    x: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    activation: Activation = "silu",
    *,
    precision: Precision = "accurate",
    alpha: float | None = None,
    limit: float | None = None,
    beta: float | None = None,
    interleaved: bool = False,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    """Return down(activation(gate(x), up(x))). Without `gate`, `up` is like `moe`'s gate_up."""
    found = None if interleaved else _whole_weights(gate, up, down)
    if found is not None and not wants_gradient(x, gate_bias, up_bias, down_bias):
        first, second, last = found
        if not second.is_whole:
            gate_bias, up_bias = None, _fused_bias([second, second], (gate_bias, up_bias))
        x, out_dtype, is_direct = as_operand(x, None)
        rest = gate_bias, up_bias, down_bias, activation, precision, alpha, limit, beta, out_dtype
        if is_direct:
            packed = None if first is None else first.weight
            return _direct.mlp(x, packed, second.weight, last.weight, *rest)
        gate = None if first is None else first.handle()
        return _operators.mlp(x, gate, second.handle(), last.handle(), *rest)
    if gate is None:
        both = linear(x, up, up_bias, precision)
        hidden = activate(both, activation, alpha, limit, beta, interleaved)
    else:
        gates, ups = projections(x, (gate, up), (gate_bias, up_bias), precision)
        hidden = gated(gates, ups, activation, alpha, limit, beta)
    return linear(hidden, down, down_bias, precision)


def matmul_experts(
    x: Tensor,
    weight: Tensor,
    ids: Tensor,
    bias: Tensor | None = None,
    precision: Precision = "accurate",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`nibblas.matmul_experts`."""
    if (contents := contents_of(weight)) is None:
        return _float_experts(x, weight, ids, bias).to(out_dtype or x.dtype)
    x, out_dtype, is_direct = as_operand(x, out_dtype, bias)
    if is_direct:
        return _moe.matmul_experts(x, contents.weight, ids, bias, precision, out_dtype=out_dtype)
    return ops.matmul_experts(x, contents.handle(), ids, bias, precision, out_dtype)


def _float_experts(x: Tensor, weight: Tensor, ids: Tensor, bias: Tensor | None) -> Tensor:
    rows, shared = x.reshape(-1, x.shape[-1]), ids.shape[-1] if x.ndim == ids.ndim else 1
    y, weights = x.new_zeros(ids.numel(), weight.shape[1]), weight.unbind()
    for expert, slots in slots_by_expert(ids, len(weights)):
        own_bias = None if bias is None else bias[expert]
        y[slots] = linear(rows[slots // shared], weights[expert], own_bias, out_dtype=y.dtype)
    return y.view(*ids.shape, weight.shape[1])


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: Activation = "silu",
    *,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """`nibblas.moe`, with its options."""
    first, second = contents_of(gate_up), contents_of(down)
    if first is None or second is None:
        y = _moe_by_steps(x, gate_up, down, ids, weights, activation, **options)
        return y.to(out_dtype or x.dtype)
    biases = options.get("gate_up_bias"), options.get("down_bias")
    x, options["out_dtype"], is_direct = as_operand(x, out_dtype, weights, *biases)
    if is_direct:
        return _moe.moe(x, first.weight, second.weight, ids, weights, activation, **options)
    return ops.moe(x, first.handle(), second.handle(), ids, weights, activation, **options)


def _moe_by_steps(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: Activation,
    precision: Precision = "accurate",
    alpha: float | None = None,
    limit: float | None = None,
    beta: float | None = None,
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    weight_on_input: bool = False,
) -> Tensor:
    ids = local_ids(ids, down.shape[0], expert_map)
    factors = torch.where(ids < down.shape[0], weights, 0).unsqueeze(-1)
    both = matmul_experts(x, gate_up, ids, gate_up_bias, precision)
    both = both * factors if weight_on_input else both
    hidden = activate(both, activation, alpha, limit, beta, interleaved).to(x.dtype)
    y = matmul_experts(hidden, down, ids, down_bias, precision)
    return (y if weight_on_input else y * factors).sum(-2)
