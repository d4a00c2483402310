"""Each output of ours beside its peers'."""

from collections.abc import Iterator

from bench import targets
from bench.calibration import FORMATS, METHODS, NAMES, RECIPES, chart
from bench.calibration.outputs import UNSEEN, Outputs, Record
from bench.plan import Plan
from bench.targets import Goal, Result
from bench.timing import Amount


def _models(plan: Plan) -> Iterator[tuple[str, Outputs]]:
    for name in NAMES:
        if name in (plan.models or NAMES):
            yield name, Outputs(name, plan.cache)


def _loss(name: str, record: Record, text: str) -> Amount:
    value, error = record["kl"][text]
    return Amount(name, [value], error, "nats")


def _time(name: str, record: Record) -> Amount:
    return Amount(name, [record["cpu_seconds"]], unit="CPU s")


def _compare(
    case: dict[str, object], ours: Record, peers: dict[str, Record], loss: float, time: float | None
) -> Iterator[Result]:
    """The goals are against the peer with the least loss: on each text, and for time, on both."""
    details: dict[str, object] = {"outputs": {"nibblas": ours, **peers}}
    for text in UNSEEN:
        others = [_loss(name, record, text) for name, record in peers.items()]
        goal = Goal(1 / loss, min(others, key=lambda other: other.seconds).name)
        yield Result(case | {"of": text}, _loss("nibblas", ours, text), [*others], [goal])
    best = min(peers, key=lambda name: sum(value for value, _ in peers[name]["kl"].values()))
    yield Result(
        case | {"of": "time"},
        _time("nibblas", ours),
        [_time(name, record) for name, record in peers.items()],
        [Goal(1 / time, best)] if time else [],
        details=details,
    )


def with_text(plan: Plan) -> Iterator[Result]:
    for model, outputs in _models(plan):
        calibrate = "--calibrate", outputs.text
        for format in plan.formats_or([*RECIPES, *FORMATS]):
            case: dict[str, object] = {"model": model, "format": format}
            if format in RECIPES:
                peer = outputs.llama_quantize(format)
                ours = outputs.ours(
                    f"nibblas.{format}.gguf", "--size", str(peer["bytes"]), *calibrate
                )
                if ours["bytes"] > peer["bytes"]:
                    raise SystemExit(f"our file has {ours['bytes']} bytes, not {peer['bytes']}")
                yield from _compare(case, ours, {"llama-quantize": peer}, targets.GGUF_LOSS, None)
            elif format in FORMATS:
                peers = {method: outputs.llmcompressor(method, format) for method in METHODS}
                ours = outputs.ours(f"nibblas.{format}", "--format", format, *calibrate)
                yield from _compare(case, ours, peers, targets.GPTQ_LOSS, targets.GPTQ_TIME)
    chart.draw(plan.cache, plan.cache / "quality.svg")


def without_text(plan: Plan) -> Iterator[Result]:
    for model, outputs in _models(plan):
        for format in plan.formats_or(FORMATS[:1]):
            if format in RECIPES:
                continue
            ours = outputs.ours(f"no-text.{format}", "--format", format, "--calibrate")
            case: dict[str, object] = {"model": model, "format": format}
            limits = targets.NO_TEXT_LOSSES.get((model, format), {})
            for text in UNSEEN:
                limit = [Amount("limit", [limits[text]], unit="nats")] if limits else []
                goals = [Goal(1, "limit")] * len(limit)
                yield Result(case | {"of": text}, _loss("nibblas", ours, text), [*limit], goals)
            yield Result(case | {"of": "time"}, _time("nibblas", ours), [], [])
