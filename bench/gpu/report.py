"""Timings as tables, with each target met or missed."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

PEERS = "humming", "torch"
MEAN_TARGET = 1.2  # against Humming, over the dense cases of one format


@dataclass(frozen=True)
class Timing:
    """What print_timing of timing.c prints."""

    operation: str
    engine: str
    format: str
    tuning: str  # empty for the library's own choice
    rows: int
    outputs: int
    inputs: int
    experts: int
    top_k: int
    copies: int
    calls: int
    rounds: int
    rest: float
    is_isolated: bool
    seconds: float
    bytes: float
    operations: float
    error: float

    @property
    def case(self) -> tuple[str, int, int, int]:
        return self.operation, self.outputs, self.inputs, self.rows

    @property
    def shape(self) -> str:
        return f"{self.outputs}x{self.inputs}"

    @property
    def has_wide_weights(self) -> bool:
        return self.operation == "matmul" and self.bytes >= self.outputs * self.inputs


def targets(timing: Timing) -> dict[str, float]:
    """The least speed wanted against each yardstick, or the least TFLOP/s. They are an H100's."""
    rows = timing.rows
    if timing.operation == "moe":
        if rows in (1, 16):
            return {"copy": 0.7 if rows == 1 else 0.85}
        return {"TFLOP/s": 600} if rows >= 8192 else {}
    if timing.operation == "experts":
        return {"humming": 1}
    if timing.operation != "matmul":
        return {"copy": 0.7 if timing.operation == "quantize" else 0.8}
    if timing.has_wide_weights:
        return {"cuBLAS": 0.95, **({"copy": 0.85} if rows == 1 else {})}
    return {"humming": 2 if timing.case == ("matmul", 4096, 4096, 1) else 0.95}


@dataclass(frozen=True)
class Comparison:
    """A case as the library runs it by default, and all else that was timed on that case."""

    ours: Timing
    others: Sequence[Timing]

    def seconds(self, engine: str, *, tuning: str = "", is_isolated: bool = False) -> float | None:
        """A peer's fastest way counts. Its 4-bit kernels are no yardstick for wider weights."""
        found = [o for o in self.others if (o.engine, o.is_isolated) == (engine, is_isolated)]
        if engine == "nibblas":
            found = [o for o in found if (o.format, o.tuning) == (self.ours.format, tuning)]
        elif engine in PEERS and self.ours.has_wide_weights:
            return None
        return min((other.seconds for other in found), default=None)

    def speed(self, engine: str, *, is_isolated: bool = False) -> float | None:
        theirs = self.seconds(engine, is_isolated=is_isolated)
        ours = self.seconds("nibblas", is_isolated=is_isolated)
        return theirs / ours if theirs and ours else None


def _table(lines: Iterable[Sequence[str]]) -> str:
    """Leaves out the columns that have only their heading."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _microseconds(seconds: float | None) -> str:
    return f"{seconds * 1e6:.1f}" if seconds else ""


def _against(comparison: Comparison, engine: str, *, is_isolated: bool = False) -> str:
    speed = comparison.speed(engine, is_isolated=is_isolated)
    seconds = comparison.seconds(engine, is_isolated=is_isolated)
    return f"{speed:.2f} ({_microseconds(seconds)})" if speed else ""


def _line(comparison: Comparison, copy_rate: float) -> dict[str, str]:
    ours = comparison.ours
    speeds = {name: speed for name in ("cuBLAS", *PEERS) if (speed := comparison.speed(name))}
    speeds["copy"] = ours.bytes / ours.seconds / copy_rate
    speeds["TFLOP/s"] = ours.operations / ours.seconds / 1e12
    goals = {name: goal for name, goal in targets(ours).items() if name in speeds}
    missed = [f"{goal:g} {name}" for name, goal in goals.items() if speeds[name] < goal]
    return {
        "rows" if ours.rows else "format": str(ours.rows or ours.format),
        "us": _microseconds(ours.seconds),
        "sm80": _microseconds(comparison.seconds("nibblas", tuning="sm80")),
        "error": f"{ours.error:.0e}" if ours.operations else "",
        "copy": f"{speeds['copy']:.2f}",
        "TFLOP/s": f"{speeds['TFLOP/s']:.0f}" if ours.operations else "",
        **{name: _against(comparison, name) for name in ("cuBLAS", *PEERS)},
        "apart": _microseconds(comparison.seconds("nibblas", is_isolated=True)),
        "humming apart": _against(comparison, "humming", is_isolated=True),
        "targets": f"MISSED {', '.join(missed)}" if missed else "met" if goals else "",
    }


def _means(compared: Sequence[Comparison]) -> list[str]:
    speeds: dict[str, list[float]] = defaultdict(list)
    for comparison in compared:
        if comparison.ours.operation == "matmul" and (speed := comparison.speed("humming")):
            speeds[comparison.ours.format].append(speed)
    means = {name: statistics.geometric_mean(each) for name, each in speeds.items()}
    return [
        f"{name} against Humming's int4-g128, over {len(speeds[name])} dense cases: {mean:.2f} in "
        f"the geometric mean ({'met' if mean >= MEAN_TARGET else 'MISSED'} {MEAN_TARGET}), and "
        f"{min(speeds[name]):.2f} at worst."
        for name, mean in means.items()
    ]


def comparisons(timings: Sequence[Timing]) -> str:
    (copy,) = (timing for timing in timings if timing.operation == "copy")
    rate = copy.bytes / copy.seconds
    compared = [
        Comparison(ours, [other for other in timings if other.case == ours.case])
        for ours in timings
        if ours.engine == "nibblas" and ours.operation != "sweep"
        if not ours.tuning and not ours.is_isolated
    ]
    tables: dict[str, list[dict[str, str]]] = defaultdict(list)
    for comparison in compared:
        ours = comparison.ours
        words = ours.operation, ours.format if ours.rows else "", ours.shape
        tables[" ".join(filter(None, words))].append(_line(comparison, rate))
    legend = (
        f"A copy reads and writes {rate / 1e9:.0f} GB/s. Ratios are nibblas' speed against the "
        "copy, cuBLAS on bf16 and the\n4-bit peers, with their times in us. 'sm80' forces the mma "
        "kernels. 'apart' has a small kernel of\nanother library after each call, and counts its "
        "time too."
    )
    parts = [
        f"{title}\n{_table([list(lines[0]), *(list(line.values()) for line in lines)])}"
        for title, lines in tables.items()
    ]
    return "\n\n".join(filter(None, [legend, *parts, "\n".join(_means(compared))]))


def sweep(timings: Sequence[Timing]) -> str:
    cases: dict[tuple[str, str, str], list[Timing]] = defaultdict(list)
    for timing in timings:
        if timing.operation == "sweep":
            cases[timing.format, timing.shape, str(timing.rows)].append(timing)
    lines = [["format", "shape", "rows", "default us", "best us", "tile / splits", "gain"]]
    for case, tried in cases.items():
        default = next(timing.seconds for timing in tried if not timing.tuning)
        best = min((timing for timing in tried if timing.tuning), key=lambda each: each.seconds)
        gain = f"{default / best.seconds:.2f}"
        lines.append(
            [*case, _microseconds(default), _microseconds(best.seconds), best.tuning, gain]
        )
    return _table(lines)
