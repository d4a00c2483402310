"""Products that nobody tuned for, drawn at random and ranked, through each interface."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import NamedTuple, TypeVar

import ml_dtypes
import numpy as np

import nibblas
from bench import targets
from bench.engines import ours
from bench.plan import Plan
from bench.targets import Result
from bench.timing import Call, Contender, Timing, race, rotation
from bench.workloads import (
    COLD_ROWS,
    Array,
    Layer,
    activation_kinds,
    checked_error,
    checked_outputs,
    cold_copies,
)
from nibblas._matmul import Precision

T = TypeVar("T")

CASES = 96
MOST_OPERATIONS = 1e11
LEAST_COLD_BYTES = 1 << 17  # a smaller weight would take too many copies, and stays in cache
TOLERANCE = 0.1  # of rough activations and outputs in 16 bits
DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}

# The ranges of N and K.
SHAPES = {
    "tiny": ((8, 200), (16, 200)),
    "small": ((200, 1500), (200, 1500)),
    "usual": ((1500, 9000), (1500, 9000)),
    "shard": ((500, 5000), (500, 5000)),
    "few outputs": ((1, 100), (2000, 40000)),
    "few inputs": ((2000, 60000), (16, 200)),
    "many outputs": ((40000, 160000), (1000, 2000)),
    "many inputs": ((1000, 2000), (40000, 160000)),
}


class Case(NamedTuple):
    format: str
    kind: str
    outputs: int
    inputs: int
    rows: int
    precision: Precision
    dtype: str
    activations: str


def _draw(plan: Plan, random: np.random.Generator, kind: str) -> Case:
    def between(least: int, most: int) -> int:
        return round(math.exp(random.uniform(math.log(least), math.log(most))))

    def one_of(choices: Sequence[T]) -> T:
        return choices[int(random.integers(len(choices)))]

    outputs, inputs = (between(*extent) for extent in SHAPES[kind])
    rows = between(1, COLD_ROWS) if random.random() < 0.75 else between(COLD_ROWS, 2048)
    rows = min(rows, int(MOST_OPERATIONS / (2 * outputs * inputs)))
    format, precision = one_of(plan.formats_or()), one_of(plan.precisions)
    dtype, activations = one_of(list(DTYPES)), one_of(list(activation_kinds()))
    return Case(format, kind, outputs, inputs, rows, precision, dtype, activations)


def _layer(case: Case) -> Layer:
    cut = 7 if case.kind == "shard" else 0
    pool = Layer.random(case.format, (min(case.outputs + cut, 64), case.inputs + cut)).floats
    floats = np.resize(pool, (case.outputs + cut, case.inputs + cut))  # drawing them all is slow
    return Layer(floats[cut:, cut:], nibblas.quantize(floats, case.format)[cut:, cut:])


def _callers(case: Case, weights: list[nibblas.Weight], x: Array) -> dict[str, list[Call]]:
    """The C call writes into one array, and the others return new ones."""
    import torch

    y = np.empty((case.rows, case.outputs), x.dtype)
    tensor = torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))
    return {
        "nibblas": [ours.matmul(x, weight, case.precision, y) for weight in weights],
        "NumPy": [partial(nibblas.matmul, x, w, precision=case.precision) for w in weights],
        "nn.Linear": [partial(nibblas.nn.Linear(w, None, case.precision), tensor) for w in weights],
    }


def _measure(plan: Plan, case: Case) -> Result:
    layer = _layer(case)
    nbytes, operations = layer.quantized.nbytes, 2 * case.rows * case.outputs * case.inputs
    cold = case.rows <= COLD_ROWS and nbytes >= LEAST_COLD_BYTES
    weights = [nibblas.pack(layer.quantized) for _ in range(cold_copies(nbytes) if cold else 1)]
    x = activation_kinds()[case.activations](case.rows, case.inputs)
    x = (x / np.abs(x).max()).astype(DTYPES[case.dtype])

    y = nibblas.matmul(x, weights[0], precision=case.precision)[:, checked_outputs(case.outputs)]
    expected = x.astype(np.float64) @ layer.decoded.T
    error = checked_error("nibblas", y.ravel(), expected.ravel(), TOLERANCE)

    turns = count()
    contenders = [
        Contender(name, rotation(calls, turns=turns))
        for name, calls in _callers(case, weights, x).items()
    ]
    moved = cold * nbytes + x.nbytes + case.rows * case.outputs * x.itemsize
    contenders += plan.ceilings.multiply(case.format, case.precision, operations)[:1]
    timing, *others = race([*contenders, plan.ceilings.read(moved)], plan.rounds)
    bound = max(other.seconds for other in others if other.name in ("read", "multiply"))
    others.append(Timing("bound", [bound + targets.C_SECONDS]))
    return Result(case._asdict(), replace(timing, error=error), others, [], operations)


def survey(plan: Plan) -> Iterator[Result]:
    """Random products, furthest from the ceilings first, beside the same through Python."""
    random, kinds = np.random.default_rng(plan.seed), list(SHAPES)
    results = [_measure(plan, _draw(plan, random, kinds[i % len(kinds)])) for i in range(CASES)]
    yield from sorted(results, key=lambda result: result.speedups["bound"])
