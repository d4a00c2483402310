"""The performance targets, and what counts as meeting one.

A goal is a least speed relative to something else that was timed in the same run: a peer, "read"
(the weights at the read ceiling), "multiply" (the operations at the ceiling of the kernel's
instruction), or another case.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from bench.timing import Timing

CEILINGS = "read", "multiply", "f32", "bound"


class Goal(NamedTuple):
    speed: float
    of: str

    def __str__(self) -> str:
        return (
            f"{self.speed:.0%} {self.of}" if self.of in CEILINGS else f"{self.speed:.3g}x {self.of}"
        )


class Target(NamedTuple):
    """The goals of a product. A plain number is a speed relative to the yardstick."""

    formats: str  # a regular expression
    precision: str  # another
    yardstick: str  # a peer
    stand_in: str | None  # the format that the yardstick runs, where it lacks the one in hand
    one_row: Goal | float
    up_to_64_rows: Goal | float
    many_rows: Goal | float

    def goal(self, rows: int, yardstick: str) -> Goal:
        goal = self.one_row if rows == 1 else self.up_to_64_rows if rows <= 64 else self.many_rows
        return goal if isinstance(goal, Goal) else Goal(goal, yardstick)


def read(share: float) -> Goal:
    return Goal(share, "read")


def f32(share: float) -> Goal:
    return Goal(share, "f32")


def peak(share: float) -> Goal:
    return Goal(share, "multiply")


GGML, ORT = "ggml", "onnxruntime"

# fmt: off
# The first line that matches a format and a precision applies.
DENSE = (
    #      formats               precision   yardstick          1 row       4-64  512 rows
    Target("mxfp4|u?int4-g32.*", "fast",     GGML, "int4-g32",  read(0.85), 2.4,  2.7),
    Target("mxfp4|u?int4-g32.*", "accurate", GGML, "int4-g32",  1.45,       1.3,  1.45),
    Target("q[4-6]_k|iq4_xs",    "fast",     GGML, "int4-g32",  read(0.85), 2.4,  2.7),
    Target("q[4-6]_k|iq4_xs",    "accurate", GGML, "int4-g32",  read(0.80), 1.3,  1.45),
    Target("i?q[2-5]_.*",        "fast",     GGML, "int4-g32",  read(0.85), 2.0,  2.3),
    Target("i?q[2-5]_.*",        "accurate", GGML, "int4-g32",  read(0.80), 1.1,  1.25),
    Target("u?int4-.*",          "fast",     ORT,  "int4-g128", read(0.80), 2.0,  2.4),
    Target("u?int4-.*",          "accurate", ORT,  "int4-g128", 1.35,       1.1,  1.35),
    Target("nvfp4",              "fast",     GGML, None,        read(0.80), 6.0,  8.0),
    Target("nvfp4",              "accurate", GGML, None,        2.1,        3.2,  4.3),
    Target("u?int8-.*|q8_0",     "fast",     GGML, "int8-g32",  read(0.85), 2.0,  2.0),
    Target("u?int8-.*|q8_0",     "accurate", GGML, "int8-g32",  read(0.80), 1.4,  1.6),
    Target(".*fp8.*|b?f16",      ".*",       GGML, "bf16",      read(0.80), 1.4,  f32(0.88)),
    Target("nf4",                ".*",       GGML, "bf16",      read(0.40), 1.4,  f32(0.80)),
    Target("f32",                ".*",       GGML, None,        read(0.80), 1.4,  f32(0.88)),
)
EXPERTS = Target("mxfp4",        "fast",     GGML, None,        read(0.80), 2.5,  4.0)

OTHER_EXPERTS  = Goal(1 / 1.15, "dense")        # at the same rows per expert
QUANTIZE_RATE  = 2e9                            # elements a second, on each thread
QUANTIZE_MXFP4 = Goal(10, GGML)
QUANTIZE_GGUF  = Goal(5, GGML)                  # in place of the rate, and with no more error
SEARCH         = Goal(1, GGML)                  # against its plain quantizer
MOVE           = Goal(1 / 2, "memcpy")          # of the larger side
FUSED_LAYOUT   = Goal(1 / 1.15, "plain")        # the same quantizer, with no layout
VARIANT        = Goal(1 / 1.1, "plain")         # per weight
SWEEP          = Goal(1 / 1.05, "more rows")    # 5% is left for noise
C_SECONDS      = 2e-6                           # for a 64 x 64 product
PYTHON_SECONDS = 10e-6
PER_THREAD     = 0.95                           # of one thread's speed
WHEN_BUSY      = 0.8                            # of the same, for all threads beside other work
GGUF_LOSS      = 0.5                            # of llama-quantize's KL divergence, at its size
GPTQ_LOSS      = 0.7                            # of the better of llmcompressor's GPTQ and AWQ
GPTQ_TIME      = 1 / 3                          # of that one's CPU seconds
NO_TEXT_LOSSES = {
    ("SmolLM2-135M-Instruct", "int4-g32"): {"Python's reference": 0.070, "English prose": 0.085},
}

# A product must also lead every peer that beats its yardstick. Its goals against peers count as
# met once it is near a ceiling.
LEAD_OVER_RIVALS = 1.1
NEAR_CEILING = read(0.85), peak(0.80)
# fmt: on


def dense_target(format: str, precision: str) -> Target:
    return next(
        t for t in DENSE if re.fullmatch(t.formats, format) and re.fullmatch(t.precision, precision)
    )


class Verdict(NamedTuple):
    goal: Goal
    state: str  # "met", "missed", or "not run" when what it compares with was left out
    by: Goal | None = None  # the ceiling that met it instead

    def __str__(self) -> str:
        return f"{self.goal}: {self.state}" + (f" by {self.by}" if self.by else "")


@dataclass
class Result:
    """One case: nibblas' timing, what it is compared with, and its goals."""

    case: dict[str, object]
    ours: Timing
    others: list[Timing]
    goals: list[Goal]
    work: float | None = None  # in one job
    unit: str = "GOP/s"  # of a billion `work` a second
    ceilings_excuse: bool = False
    details: dict[str, object] = field(default_factory=dict)  # for the JSON report only

    @property
    def speedups(self) -> dict[str, float]:
        return {other.name: self.ours.speedup_over(other) for other in self.others}

    @property
    def verdicts(self) -> list[Verdict]:
        return [self._verdict(goal) for goal in self.goals]

    @property
    def state(self) -> str:
        states = {verdict.state for verdict in self.verdicts}
        return next(
            (state for state in ("missed", "not run", "met") if state in states), "no target"
        )

    def _verdict(self, goal: Goal) -> Verdict:
        def reaches(wanted: Goal) -> bool:
            return self.speedups.get(wanted.of, 0) >= wanted.speed

        if reaches(goal):
            return Verdict(goal, "met")
        excusable = self.ceilings_excuse and goal.of not in CEILINGS
        if excusable and (ceiling := next(filter(reaches, NEAR_CEILING), None)):
            return Verdict(goal, "met", ceiling)
        return Verdict(goal, "missed" if goal.of in self.speedups else "not run")


def rival_goals(peers: list[Timing], yardstick: str) -> list[Goal]:
    """A goal against the fastest peer, if that is not the yardstick."""
    fastest = min(peers, key=lambda peer: peer.seconds, default=None)
    return [Goal(LEAD_OVER_RIVALS, fastest.name)] if fastest and fastest.name != yardstick else []
