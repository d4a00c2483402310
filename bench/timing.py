"""Times contenders in turn, so that drift in the machine falls on all of them alike."""

import os
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import Path
from typing import TypeAlias

Call: TypeAlias = Callable[[], object]

SAMPLE_SECONDS = 0.01  # long enough to hide the waking of a thread pool
SLOW_SAMPLE_SECONDS = 0.03  # past FEWEST_ROUNDS, a contender gets about this much time a round
FEWEST_ROUNDS = 3
LONGEST_SPIN_SECONDS = 1.0


@dataclass
class Contender:
    """One way to do a job."""

    name: str
    sample: Callable[[], float]  # does the job for a while, and returns the seconds for one
    error: float | None = None
    pool: str = "openmp"  # whose threads it leaves spinning


@dataclass
class Timing:
    """A contender's seconds per job, round by round. A single sample stands for every round."""

    name: str
    samples: list[float] = field(default_factory=list)
    error: float | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def speedup_over(self, other: "Timing") -> float:
        """The median of the ratios within each round."""
        theirs = cycle(other.samples) if len(other.samples) == 1 else other.samples
        return statistics.median(b / a for a, b in zip(self.samples, theirs, strict=False))


@dataclass
class Amount(Timing):
    """Any other quantity of which less is better, in the place of seconds."""

    unit: str = ""


def rotation(
    calls: Sequence[Call], jobs: float = 1, turns: Iterator[int] | None = None
) -> Callable[[], float]:
    """Sample calls that each do `jobs` jobs, going on from where the last sample stopped.

    Rotations over the same weights share `turns`, so that none meets what another just cached.
    """
    indices = turns or count()

    def sample() -> float:
        done, elapsed, start = 0, 0.0, time.perf_counter()
        while elapsed < SAMPLE_SECONDS:
            calls[next(indices) % len(calls)]()
            done += 1
            elapsed = time.perf_counter() - start
        return elapsed / (done * jobs)

    return sample


def _workers() -> list[int]:
    return [id for id in map(int, os.listdir("/proc/self/task")) if id != threading.get_native_id()]


def _is_running(worker: int) -> bool:
    with suppress(OSError):  # it has ended
        return ") R " in Path(f"/proc/self/task/{worker}/stat").read_text()
    return False


def _await_sleeping_pools() -> None:
    deadline = time.perf_counter() + LONGEST_SPIN_SECONDS
    while any(map(_is_running, _workers())):
        if time.perf_counter() > deadline:
            raise SystemExit("a thread pool never stops spinning; is OMP_WAIT_POLICY set?")


@contextmanager
def workers_apart() -> Iterator[None]:
    """Keep workers off the caller's CPU, where Linux may wake one and leave it for a second."""
    first, *others = cpus = sorted(os.sched_getaffinity(0))

    def place(caller: list[int], workers: list[int]) -> None:
        os.sched_setaffinity(0, caller)
        for worker in _workers():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(worker, workers)

    place([first], others or cpus)
    try:
        yield
    finally:
        place(cpus, cpus)


def race(contenders: Sequence[Contender], rounds: int) -> list[Timing]:
    """Time each contender, which must have run once already, in up to `rounds` rounds."""
    timings = [Timing(contender.name, error=contender.error) for contender in contenders]
    spent = [0.0] * len(contenders)
    awake = None
    with workers_apart():
        for round in range(rounds):
            for index, contender in enumerate(contenders):
                if round >= FEWEST_ROUNDS and spent[index] > SLOW_SAMPLE_SECONDS * rounds:
                    continue
                if contender.pool != awake:
                    _await_sleeping_pools()
                    awake = contender.pool
                start = time.perf_counter()
                timings[index].samples.append(contender.sample())
                spent[index] += time.perf_counter() - start
    return timings
