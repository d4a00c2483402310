"""Dense products beside themselves: no awkward input, row count or thread count may be slow."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
from ml_dtypes import bfloat16

import nibblas
from bench import targets
from bench.engines import ours
from bench.plan import KERNEL_KINDS, SQUARE, Plan
from bench.targets import Goal, Result
from bench.timing import Contender, Timing, race
from bench.workloads import COLD_ROWS, Array, Layer, activation_kinds, gaussian, planes_of

# What each precision may lose on activations that are not Gaussian.
_ROUGH_TOLERANCES = {"fast": 5e-2, "accurate": 1e-3}


def _awkward_layers(plain: Layer) -> dict[str, Layer]:
    weight, (outputs, inputs) = plain.quantized, plain.floats.shape
    layers = {
        "odd-shape": Layer.random(weight.format, (outputs - 3, inputs - 5)),
        "odd-shard": Layer(plain.floats[3:, 5:], weight[3:, 5:]),
    }
    if group := re.search(r"int\d-g(\d+)", weight.format):
        g_idx = np.random.default_rng(0).permutation(inputs) // int(group[1])
        shuffled = nibblas.Quantized(weight.format, weight.shape, g_idx=g_idx, **planes_of(weight))
        layers["act-order"] = Layer(plain.floats, shuffled)
    return layers


def variants(plan: Plan) -> Iterator[Result]:
    """Odd shapes, act-order and real activations, beside the plain case."""
    for format in plan.formats_or(KERNEL_KINDS):
        for shape in plan.shapes or [SQUARE]:
            yield from _variants(plan, Layer.random(format, shape))


def _variants(plan: Plan, plain: Layer) -> Iterator[Result]:
    format, layers = plain.quantized.format, {"plain": plain, **_awkward_layers(plain)}
    cases: dict[str, tuple[str, Callable[[int, int], Array]]] = {
        name: (name, gaussian) for name in layers
    }
    cases |= {name: ("plain", draw) for name, draw in activation_kinds().items()}
    del cases["gaussian"]
    cases["in-bf16"] = "plain", lambda rows, inputs: gaussian(rows, inputs).astype(bfloat16)
    engines = {name: ours.load(layer, cold=True) for name, layer in layers.items()}
    for precision in plan.precisions:
        for rows in plan.rows or (1, 16, 512):
            contenders = []
            for layer, activations in cases.values():
                tolerances = ours.TOLERANCES if activations is gaussian else _ROUGH_TOLERANCES
                x = activations(rows, layers[layer].floats.shape[1])
                contenders.append(engines[layer][precision].contender(x, tolerances[precision]))
            timings = dict(zip(cases, race(contenders, plan.rounds), strict=True))
            base = timings.pop("plain")
            for name, timing in timings.items():
                weights = layers[cases[name][0]].floats.size
                scaled = [seconds * weights / plain.floats.size for seconds in base.samples]
                yield Result(
                    {"format": format, "variant": name, "precision": precision, "rows": rows},
                    timing,
                    [Timing("plain", scaled, base.error)],
                    [targets.VARIANT],
                    2 * rows * weights,
                )


def sweep(plan: Plan) -> Iterator[Result]:
    """Every row count up to 64. It shows the count that loses most to a larger one."""
    outputs, inputs = (plan.shapes or [SQUARE])[0]
    x = gaussian(COLD_ROWS, inputs)
    for format in plan.formats_or(KERNEL_KINDS):
        engines = ours.load(Layer.random(format, (outputs, inputs)), cold=True)
        for precision in plan.precisions:
            engine, tolerance = engines[precision], ours.TOLERANCES[precision]
            contenders = {
                rows: engine.contender(x[:rows], tolerance) for rows in range(1, len(x) + 1)
            }
            timings = dict(zip(contenders, race(list(contenders.values()), rounds=3), strict=True))

            # Among 2016 pairs, some lose by chance: the worst few race again, head to head.
            pairs = sorted(
                (timings[a].speedup_over(timings[b]), a, b) for a, b in combinations(timings, 2)
            )
            again = {
                (a, b): race([contenders[a], contenders[b]], plan.rounds) for _, a, b in pairs[:4]
            }
            (rows, more), (timing, larger) = min(
                again.items(), key=lambda item: Timing.speedup_over(*item[1])
            )
            yield Result(
                {"format": format, "precision": precision, "rows": rows, "more": more},
                timing,
                [replace(larger, name=targets.SWEEP.of)],
                [targets.SWEEP],
                2 * rows * outputs * inputs,
                details={"seconds_by_rows": {n: each.seconds for n, each in timings.items()}},
            )


def _on_one_thread(contender: Contender) -> Contender:
    def sample() -> float:
        threads = nibblas.threads()
        nibblas.set_threads(1)
        seconds = contender.sample()
        nibblas.set_threads(threads)
        return seconds

    return replace(contender, name="one thread", sample=sample)


def scaling(plan: Plan) -> Iterator[Result]:
    """All the threads beside one."""
    threads = nibblas.threads()
    outputs, inputs = (plan.shapes or [SQUARE])[0]
    for format in plan.formats_or(KERNEL_KINDS) if threads > 1 else ():
        layer = Layer.random(format, (outputs, inputs))
        for rows in plan.rows or [512]:
            engines = ours.load(layer, cold=rows <= COLD_ROWS)
            for precision in plan.precisions:
                contender = engines[precision].contender(
                    gaussian(rows, inputs), ours.TOLERANCES[precision]
                )
                together, alone = race([contender, _on_one_thread(contender)], plan.rounds)
                yield Result(
                    {"format": format, "precision": precision, "rows": rows, "threads": threads},
                    together,
                    [alone],
                    [Goal(targets.PER_THREAD * threads, alone.name)] if rows > COLD_ROWS else [],
                    2 * rows * outputs * inputs,
                )
