"""Work that nobody tuned for, drawn at random and ranked, through each interface."""

import json
import math
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice, product
from typing import Any, TypeVar

import ml_dtypes
import numpy as np

import nibblas
from bench import targets
from bench.engines import ours
from bench.plan import Plan
from bench.sections.loading import WEIGHT_TOLERANCE
from bench.targets import Result
from bench.timing import Call, Contender, Timing, race, rotation
from bench.workloads import (
    CHECKED_TOKENS,
    COLD_ROWS,
    Array,
    Batch,
    Layer,
    Model,
    activation_kinds,
    checked_error,
    checked_outputs,
    cold_copies,
    gaussian,
)

T = TypeVar("T")
Case = dict[str, Any]

MOST_OPERATIONS = 1e11
MOST_STACKED_WEIGHTS = 4e8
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

# The ranges of the hidden and intermediate sizes.
EXPERT_SHAPES = {
    "tiny": ((16, 200), (16, 200)),
    "small": ((200, 1500), (200, 1500)),
    "usual": ((1500, 5000), (700, 3000)),
    "narrow": ((1500, 8000), (32, 300)),  # as tensor parallelism leaves them
}


class _Dice:
    """Draws cases. Sizes are uniform in their logarithm."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._random = plan, np.random.default_rng(plan.seed)

    def between(self, least: float, most: float) -> int:
        return round(math.exp(self._random.uniform(math.log(least), math.log(most))))

    def one_of(self, choices: Sequence[T]) -> T:
        return choices[int(self._random.integers(len(choices)))]

    def _rows(self, most: int, operations_each: int) -> int:
        few = self._random.random() < 0.75
        rows = self.between(1, COLD_ROWS) if few else self.between(COLD_ROWS, most)
        return min(rows, int(MOST_OPERATIONS / operations_each))

    def dense(self, kind: str) -> Case:
        outputs, inputs = (self.between(*extent) for extent in SHAPES[kind])
        rows = self._rows(2048, 2 * outputs * inputs)
        return {
            "format": self.one_of(self._plan.formats_or()),
            **{"kind": kind, "outputs": outputs, "inputs": inputs, "rows": rows},
            "precision": self.one_of(self._plan.precisions),
            "dtype": self.one_of(list(DTYPES)),
        }

    def mixture(self, kind: str) -> Case:
        hidden, intermediate = (self.between(*extent) for extent in EXPERT_SHAPES[kind])
        each = 3 * hidden * intermediate
        experts = self.between(2, min(512, MOST_STACKED_WEIGHTS / each))
        top_k = self.between(1, min(10, experts))
        return {
            "format": self.one_of(self._plan.formats_or()),
            **{"kind": kind, "hidden": hidden, "intermediate": intermediate},
            **{"experts": experts, "top_k": top_k, "tokens": self._rows(4096, 2 * top_k * each)},
            "precision": self.one_of(self._plan.precisions),
        }


def _ranked(results: Iterable[Result]) -> Iterator[Result]:
    yield from sorted(results, key=lambda result: result.speedups["bound"])


def _bound(seconds: float) -> Timing:
    return Timing("bound", [seconds + targets.C_SECONDS])


def _race(
    plan: Plan,
    case: Case,
    callers: dict[str, Sequence[Call]],
    error: float,
    moved_bytes: float,
    operations: float | None = None,
) -> Result:
    """The first caller is the C call. It writes into one array, and the others return new ones."""
    turns = count()
    contenders = [Contender(name, rotation(calls, turns=turns)) for name, calls in callers.items()]
    if operations:
        # bf16 activations meet float weights with `fast`'s instruction in either precision.
        paired = case.get("dtype") == "bf16" and re.search("fp8|f16", case["format"])
        precision = "fast" if paired else case["precision"]
        contenders += plan.ceilings.multiply(case["format"], precision, operations)[:1]
    timing, *others = race([*contenders, plan.ceilings.read(moved_bytes)], plan.rounds)
    others.append(_bound(max(ceiling.seconds for ceiling in others[len(callers) - 1 :])))
    return Result(case, replace(timing, error=error), others, [], operations)


def _tensor(array: Array) -> Any:
    import torch

    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


def _layer(case: Case) -> Layer:
    cut, format = 7 if case["kind"] == "shard" else 0, case["format"]
    outputs, inputs = case["outputs"] + cut, case["inputs"] + cut
    pool = Layer.random(format, (min(outputs, 64), inputs)).floats
    floats = np.resize(pool, (outputs, inputs))  # drawing them all is slow
    return Layer(floats[cut:, cut:], nibblas.quantize(floats, format)[cut:, cut:])


def _product(plan: Plan, case: Case) -> Result:
    layer, rows, precision = _layer(case), case["rows"], case["precision"]
    nbytes, operations = layer.quantized.nbytes, 2 * rows * layer.floats.size
    cold = rows <= COLD_ROWS and nbytes >= LEAST_COLD_BYTES
    packed = [nibblas.pack(layer.quantized) for _ in range(cold_copies(nbytes) if cold else 1)]
    x = activation_kinds()[case["activations"]](rows, case["inputs"])
    x = (x / np.abs(x).max()).astype(DTYPES[case["dtype"]])
    y, tensor = nibblas.matmul(x, packed[0], precision=precision), _tensor(x)
    checked, expected = y[:, checked_outputs(y.shape[1])], x.astype(np.float64) @ layer.decoded.T
    error = checked_error("nibblas", checked.ravel(), expected.ravel(), TOLERANCE)
    callers: dict[str, Sequence[Call]] = {
        "nibblas": [ours.matmul(x, weight, precision, y) for weight in packed],
        "NumPy": [partial(nibblas.matmul, x, w, precision=precision) for w in packed],
        "nn.Linear": [partial(nibblas.nn.Linear(w, None, precision), tensor) for w in packed],
    }
    return _race(plan, case, callers, error, cold * nbytes + x.nbytes + y.nbytes, operations)


def products(plan: Plan) -> Iterator[Result]:
    """Random products, furthest from the ceilings first, beside the same through Python."""
    dice, activations = _Dice(plan), list(activation_kinds())
    return _ranked(
        _product(plan, dice.dense(kind) | {"activations": dice.one_of(activations)})
        for kind in islice(cycle(SHAPES), 96)
    )


def _experts(plan: Plan, case: Case) -> Result:
    import torch

    fused, precision = case["work"] == "moe", case["precision"]
    sizes = {name: case[name] for name in ("hidden", "intermediate", "experts", "top_k")}
    model = Model(case["kind"], **sizes, clamped=False)
    batch = Batch(model, case["tokens"], skewed=True, fused=fused)
    weights_each = (2 + fused) * model.hidden * model.intermediate
    cold = len(batch.rows_per_expert) * weights_each >= 2 * LEAST_COLD_BYTES
    experts = ours.Experts(model, case["format"], cold)
    calls = experts.calls(batch, precision)
    y, expected = calls[0](), batch.expected(*experts.decoded)
    error = checked_error("nibblas", y[:CHECKED_TOKENS].ravel(), expected.ravel(), TOLERANCE)

    def through_torch(call: partial[Array]) -> Call:
        arguments: Any = [torch.from_numpy(a) if type(a) is np.ndarray else a for a in call.args]
        if not fused:
            return partial(call.func, *arguments)
        x, gate_up, down, *routing = arguments
        return partial(nibblas.nn.Experts(gate_up, down, precision=precision), x, *routing)

    callers: dict[str, Sequence[Call]] = {
        "nibblas": experts.prepared_calls(batch, precision, y),
        "NumPy": calls,
        "nn.Experts" if fused else "PyTorch": list(map(through_torch, calls)),
    }
    read = cold * len(batch.rows_per_expert) * sum(experts.expert_bytes[: 1 + fused])
    operations = 2 * case["tokens"] * model.top_k * weights_each
    return _race(plan, case, callers, error, read + batch.x.nbytes + y.nbytes, operations)


def _route(plan: Plan, case: Case) -> Result:
    logits, top_k = gaussian(case["tokens"], case["experts"]), case["top_k"]
    call = partial(nibblas.route, logits, top_k)
    scores = np.exp(-np.sort(-logits.astype(np.float64))[:, :top_k])
    error = checked_error("nibblas", call()[1], scores / scores.sum(1, keepdims=True), 1e-5)
    callers: dict[str, Sequence[Call]] = {
        "nibblas": [ours.prepared("route", call)],
        "NumPy": [call],
        "PyTorch": [partial(nibblas.route, _tensor(logits), top_k)],
    }
    shown = {name: case[name] for name in ("work", "experts", "top_k", "tokens")}
    return _race(plan, shown, callers, error, logits.nbytes)


def mixtures(plan: Plan) -> Iterator[Result]:
    """The same for the expert product, the fused layer and routing."""
    dice, works = _Dice(plan), {"matmul_experts": _experts, "moe": _experts, "route": _route}
    return _ranked(
        works[work](plan, {"work": work} | dice.mixture(kind))
        for work, kind in islice(cycle(product(works, EXPERT_SHAPES)), 48)
    )


def _weight(plan: Plan, case: Case) -> Result:
    layer, work, dtype = _layer(case), case["work"], DTYPES[case["dtype"]]
    quantized, floats = layer.quantized, layer.floats.astype(dtype)
    calls: dict[str, Call] = {
        "quantize": partial(nibblas.quantize, floats, case["format"]),
        "pack": partial(nibblas.pack, quantized),
        "dequantize": partial(quantized.dequantize, out_dtype=dtype),
    }
    call = calls[work]
    result, outputs = call(), checked_outputs(len(floats))
    if isinstance(result, nibblas.Quantized):
        result = result.dequantize()
    if isinstance(result, nibblas.Weight):
        result = nibblas.matmul(np.eye(16, case["inputs"], dtype=np.float32), result).T
    assert isinstance(result, np.ndarray)
    expected = floats[outputs, : result.shape[1]].astype(np.float64)
    error = checked_error("nibblas", result[outputs].ravel(), expected.ravel(), WEIGHT_TOLERANCE)

    from_c = [call] if work == "pack" else [ours.prepared(work, call)]  # pack always allocates
    moved = quantized.nbytes + (quantized.nbytes if work == "pack" else floats.nbytes)
    shown = {name: value for name, value in case.items() if name not in ("rows", "precision")}
    return _race(plan, shown, {"nibblas": from_c, "NumPy": [call]}, error, moved)


def weights(plan: Plan) -> Iterator[Result]:
    """The same for quantizing, packing and dequantizing, against reading both sides."""
    dice, works = _Dice(plan), ("quantize", "pack", "dequantize")
    return _ranked(
        _weight(plan, {"work": work} | dice.dense(kind))
        for work, kind in islice(cycle(product(works, SHAPES)), 48)
    )


def _command(case: Case) -> Iterator[Result]:
    options = "--format {format} --precision {precision} --threads {threads} --isa {isa} " + (
        "--shape {intermediate}x{hidden} --experts {experts} --top-k {top_k} --rows {tokens}"
        if "experts" in case
        else "--shape {outputs}x{inputs} --rows {rows} --dtype {dtype}"
    )
    words = options.format(**case, threads=nibblas.threads(), isa=nibblas.isa()).split()
    report = subprocess.check_output([sys.executable, "-m", "nibblas", "bench", "--json", *words])
    for row in json.loads(report)["sections"][0]["timings"]:
        if row["share_of_ceiling"]:  # routing has none
            timing = Timing("nibblas", [row["seconds"]], row["error"])
            bound = _bound(row["seconds"] * row["share_of_ceiling"])
            yield Result({"work": row["operation"]} | case, timing, [bound], [])


def command(plan: Plan) -> Iterator[Result]:
    """The same through `nibblas bench`, which checks its results and measures its own ceilings."""
    dice = _Dice(plan)
    cases = [dice.dense(kind) for kind in SHAPES if kind != "shard"]
    cases += map(dice.mixture, islice(cycle(EXPERT_SHAPES), len(cases)))
    return _ranked(result for case in cases for result in _command(case))
