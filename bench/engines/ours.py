"""nibblas."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np

import nibblas
from bench.engines import Engine, Product
from bench.timing import Call, Contender, rotation
from bench.workloads import (
    CHECKED_TOKENS,
    Array,
    Batch,
    Layer,
    Model,
    checked_error,
    cold_copies,
    gaussian,
    planes_of,
)
from nibblas import Quantized, Weight, _core
from nibblas._matmul import Precision

# The promised errors for Gaussian activations.
TOLERANCES: dict[Precision, float] = {"fast": 1e-2, "accurate": 1e-4}


def prepared(name: str, public_call: Call) -> Call:
    """Return the extension call that `public_call` ends in, with its arguments converted.

    The peers are timed on prepared graphs, and Python's checks would outweigh a small product.
    """
    function = getattr(_core, name)
    calls = []
    setattr(_core, name, lambda *arguments: calls.append(partial(function, *arguments)))
    try:
        public_call()
    finally:
        setattr(_core, name, function)
    return calls.pop()


def matmul(x: Array, weight: Weight, precision: Precision, y: Array) -> Call:
    return prepared("matmul", partial(nibblas.matmul, x, weight, precision=precision, out=y))


def _packed_copies(weight: Quantized, cold: bool) -> list[Weight]:
    return [nibblas.pack(weight) for _ in range(cold_copies(weight.nbytes) if cold else 1)]


def load(layer: Layer, cold: bool) -> dict[Precision, Engine]:
    """Return an engine for each precision. They share their weights."""
    weights = _packed_copies(layer.quantized, cold)

    def bind(precision: Precision, x: Array) -> Product:
        y = np.empty((len(x), len(layer.floats)), np.float32)
        calls = [matmul(x, weight, precision, y) for weight in weights]
        calls[0]()
        return Product(calls, y)

    turns = count()
    return {p: Engine("nibblas", partial(bind, p), layer.decoded, turns=turns) for p in TOLERANCES}


class Experts:
    """Copies of a model's experts."""

    def __init__(self, model: Model, format: str, cold: bool = True) -> None:
        self.format = format
        self._distinct = [nibblas.quantize(floats, format) for floats in model.floats()]
        self.decoded = [weight.dequantize() for weight in self._distinct]
        self.expert_bytes = [weight.nbytes / model.DISTINCT for weight in self._distinct]
        stacks = []
        for weight in self._distinct:
            planes: dict[str, Any] = {
                name: model.stacked(plane) for name, plane in planes_of(weight).items()
            }
            stacks.append(Quantized(format, (model.experts, *weight.shape[1:]), **planes))
        copies = range(cold_copies(stacks[0].nbytes) if cold else 1)
        self._copies = [list(map(nibblas.pack, stacks)) for _ in copies]
        self._dense_copies: list[list[Weight]] = []
        self._turns = count()

    def calls(self, batch: Batch, precision: Precision) -> list[partial[Array]]:
        """The public call, for each routing and copy."""
        gate_up_bias, down_bias = batch.model.biases()

        def call(ids: Array, gate_up: Weight, down: Weight) -> partial[Array]:
            if not batch.fused:
                return partial(
                    nibblas.matmul_experts, batch.x, gate_up, ids, gate_up_bias, precision
                )
            return partial(
                nibblas.moe,
                *(batch.x, gate_up, down, ids, batch.weights),
                activation="clamped_swiglu" if batch.model.clamped else "silu",
                precision=precision,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
            )

        return [call(ids, *weights) for ids in batch.routings for weights in self._copies]

    def prepared_calls(self, batch: Batch, precision: Precision, y: Array) -> list[Call]:
        name = "moe" if batch.fused else "matmul"
        return [prepared(name, partial(call, out=y)) for call in self.calls(batch, precision)]

    def contender(self, batch: Batch, precision: Precision) -> Contender:
        y = batch.empty_result()
        calls = self.prepared_calls(batch, precision, y)
        calls[0]()
        tolerance = TOLERANCES[precision] * (3 if batch.fused else 1)
        error = checked_error(
            "nibblas", y[:CHECKED_TOKENS], batch.expected(*self.decoded), tolerance
        )
        return Contender("nibblas", rotation(calls, turns=self._turns), error)

    def dense_contender(self, batch: Batch, precision: Precision) -> Contender:
        """The fused layer's products as dense ones, each with its expert's number of rows."""
        if not self._dense_copies:
            copies = range(cold_copies(int(sum(self.expert_bytes))))
            self._dense_copies = [[nibblas.pack(w[0]) for w in self._distinct] for _ in copies]
        most = batch.rows_per_expert.max()
        arrays = [(gaussian(most, w.shape[2]), gaussian(most, w.shape[1])) for w in self._distinct]

        def products(first: int) -> Iterator[Call]:
            for expert, rows in enumerate(batch.rows_per_expert, first):
                weights = self._dense_copies[expert % len(self._dense_copies)]
                for weight, (x, y) in zip(weights, arrays, strict=True):
                    yield matmul(x[:rows], weight, precision, y[:rows])

        firsts = range(0, len(self._dense_copies), len(batch.rows_per_expert))
        layers = [partial(_call_each, list(products(first))) for first in firsts]
        return Contender("dense", rotation(layers, turns=self._turns))


def _call_each(calls: list[Call]) -> None:
    for call in calls:
        call()
