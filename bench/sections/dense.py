"""Dense products beside the peers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice

import numpy as np

import nibblas
from bench.engines import Engine, ours
from bench.plan import ROWS, SQUARE, Plan
from bench.targets import Result, Target, dense_target, rival_goals
from bench.timing import race
from bench.workloads import COLD_ROWS, PEER_TOLERANCE, Layer, gaussian

REAL_SHAPES = (
    (6144, 4096),  # Llama-3.1-8B: qkv
    (28672, 4096),  # gate and up
    (4096, 14336),  # down
    (10240, 8192),  # Llama-3.1-70B: qkv
    (5120, 2880),  # gpt-oss: qkv
    (2880, 4096),  # o
    (5120, 2048),  # Qwen3-30B-A3B: qkv
    (576, 7168),  # DeepSeek-V3: kv_a
    (32768, 512),  # kv_b
    (2048, 96),  # Qwen3-30B-A3B: an expert's down projection on 8 ranks
    (576, 576),  # SmolLM2-135M: o
)


def dense(plan: Plan) -> Iterator[Result]:
    """Every format, beside every peer."""
    for format in plan.formats_or():
        for shape in plan.shapes or [SQUARE]:
            yield from _products(plan, Layer.random(format, shape), plan.rows or ROWS)


def shapes(plan: Plan) -> Iterator[Result]:
    """Real layers and random ones, beside the yardstick."""
    # These multiples let ggml use its repacked kernels.
    drawn = np.random.default_rng(plan.seed).integers((32, 8), (1024, 256), size=(4, 2)) * (8, 32)
    for format in plan.formats_or(["mxfp4"]):
        yardstick = dense_target(format, "fast").yardstick
        narrow = replace(plan, peers={k: v for k, v in plan.peers.items() if k == yardstick})
        for outputs, inputs in plan.shapes or [*REAL_SHAPES, *drawn.tolist()]:
            layer = Layer.random(format, (outputs, inputs))
            yield from _products(narrow, layer, plan.rows or (1, 16, 512))


def _load_peers(plan: Plan, layer: Layer, target: Target, cold: bool) -> tuple[list[Engine], str]:
    """Return the peers' engines, and the yardstick's name among them."""
    threads = nibblas.threads()
    loaded = {name: peer.load(layer, cold, threads) for name, peer in plan.peers.items()}
    engines = [engine for some in loaded.values() for engine in some]
    peer, stand_in = plan.peers.get(target.yardstick), target.stand_in
    # Float formats are held to ggml's bf16 even where it has a slower kernel of their own.
    needed = stand_in == "bf16" or not loaded.get(target.yardstick)
    if peer and needed and stand_in and stand_in != layer.quantized.format:
        name = f"{target.yardstick} {stand_in}"
        if others := peer.load(Layer.random(stand_in, layer.floats.shape), cold, threads):
            return [*engines, replace(others[0], name=name)], name
    return engines, target.yardstick


def _products(plan: Plan, layer: Layer, row_counts: Sequence[int]) -> Iterator[Result]:
    format, (outputs, inputs) = layer.quantized.format, layer.floats.shape
    targets = {precision: dense_target(format, precision) for precision in plan.precisions}
    for cold, counts in groupby(row_counts, lambda rows: rows <= COLD_ROWS):
        engines = ours.load(layer, cold)
        peers, yardstick = _load_peers(plan, layer, dense_target(format, "fast"), cold)
        for rows in counts:
            x, operations = gaussian(rows, inputs), 2 * rows * outputs * inputs
            limits = {p: plan.ceilings.multiply(format, p, operations) for p in targets}
            contenders = [engines[p].contender(x, ours.TOLERANCES[p]) for p in targets]
            contenders += [*chain(*limits.values()), plan.ceilings.read(layer.quantized.nbytes)]
            contenders += [peer.contender(x, PEER_TOLERANCE) for peer in peers]
            timings = iter(race(contenders, plan.rounds))
            mine = list(islice(timings, len(targets)))
            multiplies = {p: list(islice(timings, len(some))) for p, some in limits.items()}
            read, *theirs = timings
            for (precision, target), timing in zip(targets.items(), mine, strict=True):
                yield Result(
                    {
                        "format": format,
                        "shape": f"{outputs}x{inputs}",
                        "precision": precision,
                        "rows": rows,
                    },
                    timing,
                    [read, *multiplies[precision], *theirs],
                    [target.goal(rows, yardstick), *rival_goals(theirs, yardstick)],
                    operations,
                    ceilings_excuse=True,
                )
