"""What nibblas should compute, in float64 NumPy. Nothing here calls the library."""

import math
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

BF16 = np.dtype(ml_dtypes.bfloat16)
E2M1 = np.dtype(ml_dtypes.float4_e2m1fn)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
FLOATS = [np.dtype(np.float32), np.dtype(np.float16), BF16]

BOUNDS = {"accurate": 1e-4, "fast": 1e-2}
WHOLE_AXIS = 1 << 40


class Spec(NamedTuple):
    bits: int
    element: np.dtype | None  # None for integers
    scale: np.dtype | None  # None for float scales
    block: tuple[int, int] | None
    zero: str | None = None  # the attribute that holds it


SPECS = {
    "mxfp4": Spec(4, E2M1, E8M0, (1, 32)),
    "mxfp8": Spec(8, E4M3, E8M0, (1, 32)),
    "nvfp4": Spec(4, E2M1, E4M3, (1, 16)),
    "fp8-tensor": Spec(8, E4M3, None, (WHOLE_AXIS, WHOLE_AXIS)),
    "fp8-channel": Spec(8, E4M3, None, (1, WHOLE_AXIS)),
    "fp8-block": Spec(8, E4M3, None, (128, 128)),
    "q4_k": Spec(4, None, np.dtype(np.float16), (1, 256), "offsets"),
    "bf16": Spec(16, BF16, None, None),
    "f16": Spec(16, np.dtype(np.float16), None, None),
}
SUB_BLOCKS = {"q4_k": 32}  # the inputs under one 6-bit sub-scale and minimum


def spec(format):
    if format in SPECS:
        return SPECS[format]
    pattern = r"(u?)int([48])-(?:g(\d+)|channel)(-offset)?"
    unsigned, bits, group, offset = re.fullmatch(pattern, format).groups()
    zero = "offsets" if offset else "zeros" if unsigned else None
    return Spec(int(bits), None, None, (1, int(group or WHOLE_AXIS)), zero)


def wide(array):
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.float64)


def pack_nibbles(codes):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def unpacked_codes(q):
    """One code per element; two bytes for the 16-bit formats."""
    if spec(q.format).bits != 4:
        return np.ascontiguousarray(q.codes)
    nibbles = np.stack([q.codes & 15, q.codes >> 4], axis=-1).reshape(*q.shape[:-1], -1)
    return np.ascontiguousarray(nibbles[..., : q.shape[-1]])


def decode(q):
    """The exact values of a whole weight, from its arrays."""
    assert q.origin == (0, 0)
    bits, element, scale_dtype, block, zero = spec(q.format)
    codes = unpacked_codes(q)
    values = wide(codes if element is None else codes.view(element))
    if block is None:
        return values

    def per_element(plane):
        plane = wide(plane)[..., np.arange(q.shape[-2]) // block[0], :]
        if q.g_idx is None:
            return plane[..., np.arange(q.shape[-1]) // block[1]]
        return np.take_along_axis(plane, np.broadcast_to(q.g_idx[..., None, :], q.shape), -1)

    if zero == "zeros":
        values -= per_element(q.zeros)
    elif element is None and zero is None:
        values -= 2 ** (bits - 1)
    values *= per_element(q.scales if scale_dtype is None else q.scales.view(scale_dtype))
    if sub_block := SUB_BLOCKS.get(q.format):
        sub_blocks = np.arange(q.shape[-1]) // sub_block
        values *= q.sub_scales[..., sub_blocks]
        values += per_element(q.offsets) * q.minimums[..., sub_blocks]
    elif zero == "offsets":
        values += per_element(q.offsets)
    if q.global_scale is not None:
        values *= wide(q.global_scale)[..., None, None]
    return values


class Expected(NamedTuple):
    """Exact rows, and for each the sum of the squares of all the terms that went into it."""

    rows: np.ndarray
    energy: np.ndarray

    def error(self, y):
        """The worst row's relative error."""
        assert y.shape == self.rows.shape
        size = np.maximum(np.linalg.norm(self.rows, axis=-1), np.sqrt(self.energy))
        distance = np.linalg.norm(wide(y) - self.rows, axis=-1)
        return np.max(distance / np.maximum(size, 1e-300), initial=0)

    def check(self, y, bound):
        bound *= 3 if y.shape[-1] < 64 else 1
        error = self.error(y)
        assert error <= bound, f"the error is {error:.3g}, above {bound:.3g}"


def product(x, w, bias=None):
    x = wide(x)
    return Expected(x @ w.T + (0 if bias is None else wide(bias)), x**2 @ (w**2).sum(axis=0))


def expert_product(x, w, ids, bias=None):
    x = np.broadcast_to(x if x.ndim > ids.ndim else x[..., None, :], (*ids.shape, x.shape[-1]))
    rows, energy = np.zeros((*ids.shape, w.shape[1])), np.zeros(ids.shape)
    for expert in range(len(w)):
        slots = ids == expert
        expert_bias = None if bias is None else bias[expert]
        rows[slots], energy[slots] = product(x[slots], w[expert], expert_bias)
    return Expected(rows, energy)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def activate(t, activation, interleaved, alpha=1.702, limit=7.0, beta=1.0):
    if activation == "relu2":
        return np.maximum(t, 0) ** 2
    gate, up = (t[..., 0::2], t[..., 1::2]) if interleaved else np.split(t, 2, axis=-1)
    if activation == "silu":
        return gate * sigmoid(gate) * up
    if activation == "gelu":
        return gate / 2 * np.vectorize(math.erfc, otypes=[float])(-gate / math.sqrt(2)) * up
    if activation == "gelu_tanh":
        return gate * sigmoid(2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)) * up
    gate = np.minimum(gate, limit)
    return gate * sigmoid(alpha * gate) * (np.clip(up, -limit, limit) + beta)


def moe(
    x,
    gate_up,
    down,
    ids,
    weights,
    activation="silu",
    interleaved=False,
    gate_up_bias=None,
    down_bias=None,
    weight_on_input=False,
    **constants,
):
    weights = np.where((ids >= 0) & (ids < len(down)), wide(weights), 0)
    before, after = (weights, np.ones(ids.shape))[:: 1 if weight_on_input else -1]
    t = expert_product(x, gate_up, ids, gate_up_bias).rows * before[..., None]
    rows, energy = expert_product(
        activate(t, activation, interleaved, **constants), down, ids, down_bias
    )
    return Expected((rows * after[..., None]).sum(axis=-2), (energy * after**2).sum(axis=-1))


def route(
    logits,
    top_k,
    renormalize=True,
    scoring="softmax",
    correction_bias=None,
    groups=1,
    top_groups=1,
    scaling_factor=1,
):
    def best(values, count):
        return np.argsort(-values, axis=-1, kind="stable")[..., :count]

    logits = wide(logits)
    if scoring == "sigmoid":
        scores = sigmoid(logits)
    else:
        scores = np.exp(logits - logits.max(axis=-1, keepdims=True))
        scores /= scores.sum(axis=-1, keepdims=True)
    choice = scores if correction_bias is None else scores + wide(correction_bias)
    grouped = choice.reshape(len(logits), groups, -1)
    group_scores = np.sort(grouped)[..., -1 if correction_bias is None else -2 :].sum(axis=-1)
    kept = np.zeros(group_scores.shape, bool)
    np.put_along_axis(kept, best(group_scores, top_groups), True, axis=-1)
    ids = best(np.where(kept[..., None], grouped, -np.inf).reshape(logits.shape), top_k)
    weights = np.take_along_axis(scores, ids, axis=-1)
    if renormalize:
        weights /= weights.sum(axis=-1, keepdims=True)
    return ids, weights * scaling_factor
