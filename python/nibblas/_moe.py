"""Mixture of experts: routing, the expert product and the fused layer."""

import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import (
    Array,
    DTypeName,
    Like,
    Values,
    bias_matrix,
    coefficients,
    compact,
    empty,
    floats,
    indices,
    matrix,
    public,
    require_shape,
    saturated_ids,
)
from ._devices import call, multiply
from ._matmul import Precision
from ._results import deliver, float_result
from ._scalars import integer, real
from ._weight import Weight, handle_of

Activation: TypeAlias = Literal["silu", "gelu", "gelu_tanh", "clamped_swiglu", "relu2"]

# nib_swiglu's fields in order, with the values for those that a caller who sets some leaves out.
GPT_OSS_SWIGLU = {"alpha": 1.702, "limit": 7.0, "beta": 1.0}
_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


def _float32(name: str, values: Values, shape: tuple[int, ...]) -> Array:
    return compact(require_shape(name, coefficients(name, values), shape), np.float32)


def _extent(slots: Array) -> tuple[int, int]:
    """The number of tokens, and top_k."""
    return math.prod(slots.shape[:-1]), slots.shape[-1]


def _expert_map(values: Values) -> Array:
    array = compact(indices("expert_map", values, np.int32))
    return require_shape("expert_map", array, (math.prod(array.shape),))


def swiglu_of(activation: str, **constants: float | None) -> NDArray[Any] | None:
    given = {name: real(name, value) for name, value in constants.items() if value is not None}
    if not given:
        return None
    if activation != "clamped_swiglu":
        raise ValueError(f"{' and '.join(given)}: for 'clamped_swiglu' only, not {activation!r}")
    return np.array(list((GPT_OSS_SWIGLU | given).values()), np.float32)


def route(
    logits: Like,
    top_k: int,
    renormalize: bool = True,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    correction_bias: Values | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    scaling_factor: float = 1.0,
) -> tuple[Like, Like]:
    """Choose each token's experts: int32 ids and float32 weights, both [..., top_k].

    The best expert comes first, and ties go to the lower index. The default, a softmax that is
    renormalized over the chosen experts, is also "top-k, then softmax".

    Args:
        logits: [..., E].
        top_k: How many experts a token takes.
        renormalize: Whether the chosen scores are scaled to sum to 1.
        scoring: How logits become scores.
        correction_bias: [E], added to the scores for choosing only.
        groups: Cuts the experts into this many equal groups, as DeepSeek does.
        top_groups: How many of the best groups a token chooses within.
        scaling_factor: Multiplies the final weights.
    """
    scores = coefficients("logits", logits, axes=1)
    *tokens, experts = scores.shape
    if not 1 <= integer("top_k", top_k) <= experts:
        raise ValueError(f"top_k is {top_k}, but must be from 1 to the {experts} experts")
    if np.float32(real("scaling_factor", scaling_factor)) == 0:  # C would read "the default"
        raise ValueError(f"scaling_factor is {scaling_factor}, which would zero every weight")
    ids, weights = (empty(scores, (*tokens, int(top_k)), dtype) for dtype in (_INT32, _FLOAT32))
    call(
        scores.device,
        _core.route,
        matrix(scores),
        (ids, weights),
        scoring,
        renormalize,
        None
        if correction_bias is None
        else _float32("correction_bias", correction_bias, (experts,)),
        0 if groups is None else integer("groups", groups),
        0 if top_groups is None else integer("top_groups", top_groups),
        scaling_factor,
    )
    return public(ids), public(weights)


def matmul_experts(
    x: Like,
    weight: Weight,
    ids: Values,
    bias: Values | None = None,
    precision: Precision = "accurate",
    *,
    out: Like | None = None,
    out_dtype: DTypeName = None,
) -> Like:
    """Multiply each slot by its expert, giving [..., top_k, N].

    Args:
        x: One row per token, [..., K], or one per slot, [..., top_k, K].
        weight: Packed experts [E, N, K].
        ids: Integers [..., top_k]. An id outside [0, E) gives a row of zeros, without bias.
        bias: [E, N].
        precision, out, out_dtype: As for `matmul`.
    """
    handle = handle_of("weight", weight)
    device = weight.device
    rows: Array = floats("x", x)
    slots: Array = saturated_ids(ids)
    if rows.shape[:-1] not in (slots.shape[:-1], slots.shape):
        raise ValueError(
            f"x has shape {rows.shape}: not a row per token or slot of ids {slots.shape}"
        )
    result, y = float_result(rows, (*slots.shape, weight.shape[-2]), rows.dtype, out, out_dtype)
    arguments = handle, matrix(rows), y, bias_matrix("bias", bias), precision, (slots, None)
    scratch_size = _core.matmul_experts_scratch_size
    multiply(device, _core.matmul, arguments, scratch_size, handle, *_extent(slots))
    return deliver(result, y[0])


def moe(
    x: Like,
    gate_up: Weight,
    down: Weight,
    ids: Values,
    weights: Values,
    activation: Activation = "silu",
    *,
    precision: Precision = "accurate",
    alpha: float | None = None,
    limit: float | None = None,
    beta: float | None = None,
    interleaved: bool = False,
    gate_up_bias: Values | None = None,
    down_bias: Values | None = None,
    expert_map: Values | None = None,
    weight_on_input: bool = False,
    out: Like | None = None,
    out_dtype: DTypeName = None,
) -> Like:
    """Return the sum over each token's slots of weight * down(activation(gate_up(x))), [..., H].

    Args:
        x: float32, float16 or bfloat16, [..., H].
        gate_up: Packed experts [E, 2I, H]; for "relu2", which has no gate, [E, I, H].
        down: Packed experts [E, H, I].
        ids: Integers [..., top_k]. A slot whose id names no expert adds exactly zero.
        weights: The router's weights, [..., top_k].
        activation: What joins gate and up.
        alpha, limit, beta: With g = min(gate, limit), "clamped_swiglu" is
            g * sigmoid(alpha * g) * (clip(up, -limit, limit) + beta). The defaults are gpt-oss's
            1.702, 7 and 1.
        interleaved: Whether gate and up rows alternate; otherwise all gate rows come first.
        gate_up_bias: [E, 2I].
        down_bias: [E, H].
        expert_map: For expert parallelism: each global id's local expert, or -1 if elsewhere.
        weight_on_input: Whether the router's weights scale gate_up's output instead of down's.
        precision, out, out_dtype: As for `matmul`.
    """
    handles: tuple[object, object] = handle_of("gate_up", gate_up), handle_of("down", down)
    device = gate_up.device
    rows: Array = floats("x", x)
    slots: Array = saturated_ids(ids)
    if down.device != device:
        raise ValueError(f"gate_up is on {device}, but down is on {down.device}")
    require_shape("ids", slots, (*rows.shape[:-1], slots.shape[-1]))
    local_ids = None if expert_map is None else _expert_map(expert_map)
    result, y = float_result(rows, (*rows.shape[:-1], down.shape[-2]), rows.dtype, out, out_dtype)
    arguments = (
        *handles,
        matrix(rows),
        (slots, _float32("weights", weights, slots.shape)),
        y,
        precision,
        activation,
        swiglu_of(activation, alpha=alpha, limit=limit, beta=beta),
        interleaved,
        weight_on_input,
        bias_matrix("gate_up_bias", gate_up_bias),
        bias_matrix("down_bias", down_bias),
        local_ids,
        0 if local_ids is None else local_ids.shape[0],
    )
    multiply(device, _core.moe, arguments, _core.moe_scratch_size, *handles, *_extent(slots))
    return deliver(result, y[0])


def matmul_experts_scratch_size(weight: Weight, tokens: int, top_k: int) -> int:
    """Return the most scratch bytes that `matmul_experts` keeps, per calling thread."""
    handle = handle_of("weight", weight)
    extent = integer("tokens", tokens), integer("top_k", top_k)
    return call(weight.device, _core.matmul_experts_scratch_size, handle, *extent)


def moe_scratch_size(gate_up: Weight, down: Weight, tokens: int, top_k: int) -> int:
    """Return the most scratch bytes that `moe` keeps, per calling thread."""
    handles = handle_of("gate_up", gate_up), handle_of("down", down)
    extent = integer("tokens", tokens), integer("top_k", top_k)
    return call(gate_up.device, _core.moe_scratch_size, *handles, *extent)
