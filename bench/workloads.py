"""The weights and inputs that every contender is given, and the check of what it makes of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import nibblas

Array: TypeAlias = NDArray[Any]

COLD_BYTES = 500_000_000
COLD_ROWS = 64  # with more rows than this, a product no longer waits for its weights
CHECKED_OUTPUTS = 256
CHECKED_TOKENS = 3
PEER_TOLERANCE = 5e-2


@lru_cache(maxsize=4)
def gaussian_weights(*shape: int) -> Array:
    return gaussian(*shape).astype(ml_dtypes.bfloat16)


def gaussian(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def heavy_tailed(rows: int, columns: int) -> Array:
    """What a down projection receives: the output of a SwiGLU."""
    return swiglu(gaussian(rows, 2 * columns))


def with_outliers(rows: int, columns: int) -> Array:
    """What the other projections receive: a few channels that are far larger in every row."""
    x = gaussian(rows, columns)
    x[:, np.random.default_rng(0).choice(columns, max(1, columns // 512), replace=False)] *= 100
    return x


@cache
def activation_kinds() -> dict[str, Callable[[int, int], Array]]:
    """Each way to draw [rows, columns] activations. The real ones take a model from the hub."""
    from bench.models import activations  # it imports transformers

    real = activations.record()
    return {"gaussian": gaussian, "heavy-tailed": heavy_tailed, "outliers": with_outliers, **real}


def swiglu(gate_up: Array, clamped: bool = False) -> Array:
    gate, up = np.split(gate_up, 2, axis=-1)
    alpha = 1.0
    if clamped:
        gate, up, alpha = np.minimum(gate, 7), np.clip(up, -7, 7) + 1, 1.702
    return np.asarray(gate / (1 + np.exp(-alpha * gate)) * up)


def cold_copies(weight_bytes: int) -> int:
    return math.ceil(COLD_BYTES / weight_bytes)


def checked_error(name: str, result: Array, expected: Array, tolerance: float) -> float:
    """Return the worst row's relative error, or stop the run: a wrong result has no speed."""
    misses = np.linalg.norm(result.astype(np.float64) - expected, axis=-1)
    error = float(np.max(misses / np.linalg.norm(expected, axis=-1)))
    if not error <= tolerance:
        raise SystemExit(f"{name} is wrong: its error is {error:.1e}, above {tolerance:.0e}")
    return error


def checked_outputs(outputs: int) -> Array:
    return np.unique(np.linspace(0, outputs - 1, CHECKED_OUTPUTS).astype(int))


def planes_of(weight: nibblas.Quantized) -> dict[str, Any]:
    names = (
        "codes",
        "scales",
        "zeros",
        "offsets",
        "global_scale",
        "sub_scales",
        "minimums",
        "high_bits",
    )
    return {name: plane for name in names if (plane := getattr(weight, name)) is not None}


@dataclass
class Layer:
    """A dense weight [N, K]."""

    floats: Array
    quantized: nibblas.Quantized

    @classmethod
    def random(cls, format: str, shape: tuple[int, int]) -> "Layer":
        floats = gaussian_weights(*shape)
        return cls(floats, nibblas.quantize(floats, format))

    @cached_property
    def decoded(self) -> Array:
        """The rows of the checked outputs."""
        return np.asarray(self.quantized.dequantize())[checked_outputs(len(self.floats))]


@dataclass(frozen=True)
class Model:
    """A mixture-of-experts layer's architecture."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    clamped: bool  # gpt-oss's SwiGLU, which comes with biases

    # Expert e is a copy of expert e % DISTINCT, which spares quantizing gigabytes.
    DISTINCT = 3

    def floats(self) -> tuple[Array, Array]:
        """gate_up and down, for the distinct experts."""
        return (
            gaussian_weights(self.DISTINCT, 2 * self.intermediate, self.hidden),
            gaussian_weights(self.DISTINCT, self.hidden, self.intermediate),
        )

    def biases(self) -> tuple[Array, Array] | tuple[None, None]:
        if not self.clamped:
            return None, None
        return gaussian(self.experts, 2 * self.intermediate), gaussian(self.experts, self.hidden)

    def stacked(self, distinct: Array) -> Array:
        return distinct[np.arange(self.experts) % self.DISTINCT]


MODELS = (
    Model("gpt-oss-20b", hidden=2880, intermediate=2880, experts=32, top_k=4, clamped=True),
    Model("Qwen3-30B-A3B", hidden=2048, intermediate=768, experts=128, top_k=8, clamped=False),
)


class Batch:
    """Tokens on their way through a model's experts: the whole layer, or gate_up alone."""

    def __init__(self, model: Model, tokens: int, skewed: bool, fused: bool) -> None:
        random = np.random.default_rng(tokens)
        scores = random.gumbel(size=(tokens, model.experts))
        if skewed:  # Zipf's law: the nth most popular expert is drawn 1/n as often as the first
            scores -= np.log(np.arange(1, model.experts + 1))
        ids = np.argsort(-scores)[:, : model.top_k]
        _, ranks, self.rows_per_expert = np.unique(ids, return_inverse=True, return_counts=True)

        # The same routing on other experts each time, as the next layer has other favourites.
        labels = random.permutation(model.experts).astype(np.int32)
        shifts = range(0, model.experts, len(self.rows_per_expert))
        self.routings = [labels[(ranks + shift) % model.experts] for shift in shifts]

        self.model, self.skewed, self.fused = model, skewed, fused
        self.x = gaussian(tokens, model.hidden) / np.float32(math.sqrt(model.hidden))
        self.weights = random.dirichlet(np.full(model.top_k, 4), tokens).astype(np.float32)

    def empty_result(self) -> Array:
        shape = (
            (self.model.hidden,) if self.fused else (self.model.top_k, 2 * self.model.intermediate)
        )
        return np.empty((len(self.x), *shape), np.float32)

    def expected(self, gate_up: Array, down: Array) -> Array:
        """The first tokens' results under the first routing, from the decoded distinct experts."""
        ids = self.routings[0][:CHECKED_TOKENS]
        gate_up_bias, down_bias = self.model.biases()

        def product(x: Array, weight: Array, bias: Array | None) -> Array:
            y = np.zeros((*ids.shape, weight.shape[1]), np.float32)
            for expert, decoded in enumerate(weight):
                chosen = ids % len(weight) == expert
                y[chosen] = x[chosen] @ decoded.T
            return y if bias is None else y + bias[ids]

        slots = np.repeat(self.x[:CHECKED_TOKENS, None], ids.shape[1], axis=1)
        slots = product(slots, gate_up, gate_up_bias)
        if not self.fused:
            return slots
        slots = product(swiglu(slots, self.model.clamped), down, down_bias)
        return np.asarray((slots * self.weights[:CHECKED_TOKENS, :, None]).sum(axis=1))
