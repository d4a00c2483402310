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

F16 = np.dtype(np.float16)
IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])

# bitsandbytes' tables.
TABLES = {
    "nf4": np.float32(
        [
            *[-1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453],
            *[-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0],
            *[0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224],
            *[0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1],
        ]
    ),
    "bnb-fp4": np.float32([0, 1, 128, 192, 64, 96, 32, 48, 0, -1, -128, -192, -64, -96, -32, -48])
    / 192,
}

BOUNDS = {"accurate": 1e-4, "fast": 1e-2}
WHOLE_AXIS = 1 << 40


class Spec(NamedTuple):
    bits: int
    element: np.dtype | None  # None for integers, and for the indices into a table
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
    "q4_0": Spec(4, None, F16, (1, 32)),
    "q4_1": Spec(4, None, F16, (1, 32), "offsets"),
    "q5_0": Spec(5, None, F16, (1, 32)),
    "q5_1": Spec(5, None, F16, (1, 32), "offsets"),
    "q8_0": Spec(8, None, F16, (1, 32)),
    "q2_k": Spec(2, None, F16, (1, 256), "offsets"),
    "q3_k": Spec(3, None, F16, (1, 256)),
    "q4_k": Spec(4, None, F16, (1, 256), "offsets"),
    "q5_k": Spec(5, None, F16, (1, 256), "offsets"),
    "q6_k": Spec(6, None, F16, (1, 256)),
    "iq4_nl": Spec(4, None, F16, (1, 32)),
    "iq4_xs": Spec(4, None, F16, (1, 256)),
    "bf16": Spec(16, BF16, None, None),
    "f16": Spec(16, F16, None, None),
    "f32": Spec(32, np.dtype(np.float32), None, None),
}
GGUF_FORMATS = [format for format in SPECS if SPECS[format].scale == F16]

# The inputs of a sub-block, and the values that its sub-scale and any minimum may take.
SUB_BLOCKS = {
    "q2_k": (16, range(16)),
    "q3_k": (16, range(-32, 32)),
    "q4_k": (32, range(64)),
    "q5_k": (32, range(64)),
    "q6_k": (16, range(-128, 128)),
    "iq4_xs": (32, range(-32, 32)),
}
LOW_BITS = {3: 2, 5: 4, 6: 4}  # of the codes whose other bits lie in `high_bits`


def table_of(format):
    return next((table for name, table in TABLES.items() if format.startswith(name)), None)


def spec(format):
    if format in SPECS:
        return SPECS[format]
    if found := re.fullmatch(r"(?:nf4|bnb-fp4)(?:-g(\d+)|(-channel))?", format):
        return Spec(4, None, None, (1, WHOLE_AXIS if found[2] else int(found[1] or 64)))
    pattern = r"(u?)int([2-68])-(?:g(\d+)|channel)(-offset)?"
    unsigned, bits, group, offset = re.fullmatch(pattern, format).groups()
    zero = "offsets" if offset else "zeros" if unsigned else None
    return Spec(int(bits), None, None, (1, int(group or WHOLE_AXIS)), zero)


def wide(array):
    with np.errstate(invalid="ignore"):
        return np.asarray(array).astype(np.float64)


def pack_fields(fields, bits):
    each = 8 // bits
    fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % each)])
    return sum(fields[..., i::each] << i * bits for i in range(each)).astype(np.uint8)


def unpack_fields(packed, bits, count):
    fields = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=-1)
    return np.ascontiguousarray(fields.reshape(*packed.shape[:-1], -1)[..., :count])


def pack_nibbles(codes):
    return pack_fields(codes, 4)


def packed_codes(codes, bits):
    """The arrays that hold codes of up to 8 bits."""
    if low := LOW_BITS.get(bits):
        return packed_codes(codes % 2**low, low) | {
            "high_bits": pack_fields(codes >> low, bits - low)
        }
    return {"codes": pack_fields(codes, bits)}


def unpacked_codes(q):
    """One code per element; its bytes for the formats of 16 and 32 bits."""
    bits, count = spec(q.format).bits, q.shape[-1]
    if low := LOW_BITS.get(bits):
        high = unpack_fields(q.high_bits, bits - low, count)
        return unpack_fields(q.codes, low, count) | high << low
    return unpack_fields(q.codes, bits, count) if bits < 8 else np.ascontiguousarray(q.codes)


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

    if q.format.startswith("iq4"):
        values = wide(IQ4[codes])
    elif (table := table_of(q.format)) is not None:
        values = wide(table[codes])
    elif zero == "zeros":
        values -= per_element(q.zeros)
    elif element is None and zero is None:
        values -= 2 ** (bits - 1)
    values *= per_element(q.scales if scale_dtype is None else q.scales.view(scale_dtype))
    if q.format in SUB_BLOCKS:
        sub_blocks = np.arange(q.shape[-1]) // SUB_BLOCKS[q.format][0]
        values *= q.sub_scales[..., sub_blocks]
        if zero:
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
