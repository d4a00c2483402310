"""Mixtures of experts, at real shapes and with uniform and skewed routing."""

from collections.abc import Iterator
from itertools import product

import nibblas
from bench import targets
from bench.engines import ggml, ours
from bench.plan import ROWS, Plan
from bench.targets import EXPERTS, Result
from bench.timing import race
from bench.workloads import MODELS, Batch, Model
from nibblas._matmul import Precision


def _models(plan: Plan) -> list[Model]:
    return [model for model in MODELS if model.name in (plan.models or [model.name])]


def _result(
    plan: Plan, experts: ours.Experts, batch: Batch, precision: Precision, peer: ggml.Experts | None
) -> Result:
    model, format, tokens = batch.model, experts.format, len(batch.x)
    products = 2 if batch.fused else 1
    operations = 2 * tokens * model.top_k * model.hidden * model.intermediate * (products + 1)
    weight_bytes = len(batch.rows_per_expert) * sum(experts.expert_bytes[:products])
    contenders = [experts.contender(batch, precision), plan.ceilings.read(weight_bytes)]
    contenders += plan.ceilings.multiply(format, precision, operations)
    has_yardstick = (format, precision) == (EXPERTS.formats, EXPERTS.precision)
    if not has_yardstick:
        contenders.insert(1, experts.dense_contender(batch, precision))
    elif peer:
        contenders.append(peer.contender(batch))
    timing, *others = race(contenders, plan.rounds)
    return Result(
        {
            "model": model.name,
            "work": "layer" if batch.fused else "product",
            "routing": "skewed" if batch.skewed else "uniform",
            "format": format,
            "precision": precision,
            "tokens": tokens,
        },
        timing,
        others,
        [EXPERTS.goal(tokens, EXPERTS.yardstick) if has_yardstick else targets.OTHER_EXPERTS],
        operations,
        ceilings_excuse=has_yardstick,
    )


def moe(plan: Plan) -> Iterator[Result]:
    """MXFP4 `fast`: the expert product and the fused layer, beside ggml's graphs for them."""
    format = EXPERTS.formats
    if format not in plan.formats_or() or "fast" not in plan.precisions:
        return
    for model in _models(plan):
        experts = ours.Experts(model, format)
        peer = ggml.Experts(model, format, nibblas.threads()) if "ggml" in plan.peers else None
        for fused, skewed, tokens in product((False, True), (False, True), plan.rows or ROWS):
            if tokens > 1 or not skewed:  # one token has no skew
                yield _result(plan, experts, Batch(model, tokens, skewed, fused), "fast", peer)


def moe_formats(plan: Plan) -> Iterator[Result]:
    """The fused layer in every other format and precision, beside its own dense kernel."""
    for model, format in product(_models(plan), plan.formats_or()):
        precisions = [
            p for p in plan.precisions if (format, p) != (EXPERTS.formats, EXPERTS.precision)
        ]
        if precisions:
            experts = ours.Experts(model, format)
            for precision, tokens in product(precisions, plan.rows or ROWS):
                batch = Batch(model, tokens, skewed=True, fused=True)  # crowded and idle experts
                yield _result(plan, experts, batch, precision, None)
