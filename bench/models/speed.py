"""Tokens a second, through `generate`."""

import gc
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import transformers

import nibblas
from bench.models import NAMES, checkpoints, llama_cpp
from bench.plan import Plan
from bench.targets import Goal, Result
from bench.timing import Contender, Timing, race
from bench.workloads import Array, checked_error

PROMPT_TOKENS = 512
SHORT_PROMPT_TOKENS, NEW_TOKENS = 64, 8  # for timing generation
GENERATION_RACES = 3  # a race gives slow contenders few rounds, and memory's speed drifts
GPT_OSS_LAYERS = 2  # in f32, each takes 3.3 GB

# Against the faster of transformers' f32 and bf16.
GENERATION_SPEED = 2.5
PROMPT_SPEEDS = {"accurate": 1.2, "fast": 2.0}

# Against stock llama.cpp on the same weights.
GENERATION_LEAD, FAST_PROMPT_LEAD = 1.0, 3.0

# The format of the matrices that a checkpoint leaves in bf16: as stored, or as llama.cpp's users
# get them.
RESTS = None, "int8-g32"

# Of the last token's logits. Rounding can change a random router's choice.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-2, 0.7


class Runner(Protocol):
    def logits(self, prompt: list[int]) -> Array:
        """Those of the last token."""

    def generate(self, prompt: list[int], count: int) -> list[float]:
        """Choose `count` tokens greedily, and return when each appeared."""


class _Clock(list[float]):
    """A streamer for `generate`."""

    def put(self, tokens: object) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        del self[0]  # the prompt's


class Transformers:
    """A transformers model. The two precisions of nibblas share one, to save memory."""

    def __init__(self, model: Any, precision: str | None = None) -> None:
        self._model, self._precision = model, precision
        self._packed = [module for module in model.modules() if hasattr(module, "precision")]

    def _ids(self, prompt: list[int]) -> torch.Tensor:
        for module in self._packed:
            module.precision = self._precision
        return torch.tensor([prompt])

    def logits(self, prompt: list[int]) -> Array:
        with torch.no_grad():
            logits = self._model(self._ids(prompt), logits_to_keep=1).logits
        return np.asarray(logits[0, -1].float())

    def generate(self, prompt: list[int], count: int) -> list[float]:
        clock, ids = _Clock(), self._ids(prompt)
        self._model.generate(ids, max_new_tokens=count, eos_token_id=None, streamer=clock)
        return clock


def _prompt_seconds(runner: Runner, prompt: list[int]) -> float:
    start = time.perf_counter()
    return runner.generate(prompt, 1)[0] - start


def _token_seconds(runner: Runner, prompt: list[int]) -> float:
    times = runner.generate(prompt, NEW_TOKENS + 1)
    return (times[-1] - times[0]) / NEW_TOKENS


class _Course:
    """The jobs that every runner does, and their timings so far."""

    def __init__(self, plan: Plan, vocabulary: int) -> None:
        def tokens(count: int) -> list[int]:
            return list(map(int, np.random.default_rng(count).integers(vocabulary, size=count)))

        self._rounds, self._short = plan.rounds, tokens(SHORT_PROMPT_TOKENS)
        self._expected: Array | None = None
        self.jobs = {1: partial(_token_seconds, prompt=self._short)} | {
            count: partial(_prompt_seconds, prompt=tokens(count))
            for count in plan.rows or [PROMPT_TOKENS]
            if count > 1
        }
        self.timings: dict[tuple[int, str], Timing] = {}

    def run(self, runners: dict[str, Runner]) -> None:
        """Check the runners against the first that ever ran, and race them."""
        errors = {}
        for name, runner in runners.items():
            logits = runner.logits(self._short).astype(np.float64)
            self._expected = logits if self._expected is None else self._expected
            tolerance = EXACT_TOLERANCE if name == "accurate" else ROUNDED_TOLERANCE
            errors[name] = checked_error(name, logits, self._expected, tolerance)
        for tokens, job in self.jobs.items():
            contenders = [
                Contender(name, partial(job, runner), errors[name], pool=type(runner).__name__)
                for name, runner in runners.items()
            ]
            for _ in range(GENERATION_RACES if tokens == 1 else 1):
                for timing in race(contenders, self._rounds):
                    empty = Timing(timing.name, error=timing.error)
                    self.timings.setdefault((tokens, timing.name), empty).samples += timing.samples


def _label(name: str, rest: str | None) -> str:
    return f"{name} {rest}" if rest else name


def _runners(plan: Plan, folder: Path, config: Any, most_tokens: int) -> dict[str, Runner]:
    runners: dict[str, Runner] = {}
    for rest in RESTS:
        model = nibblas.hf.load(folder, rest, head_format=rest)
        modes = sorted(plan.precisions)  # without a float peer, the first is the reference
        runners |= {_label(mode, rest): Transformers(model, mode) for mode in modes}
        if "ggml" in plan.peers:
            path = llama_cpp.write(folder, config, rest)
            runners[_label("llama.cpp", rest)] = llama_cpp.Model(
                path, config.vocab_size, most_tokens, nibblas.threads()
            )
    if "torch" in plan.peers:
        runners["bf16"] = Transformers(checkpoints.expanded(folder, config, torch.bfloat16))
    return runners


def _results(plan: Plan, name: str, course: _Course) -> Iterator[Result]:
    for tokens in course.jobs:
        timings = {label: t for (count, label), t in course.timings.items() if count == tokens}
        floats = [
            Timing(f"transformers {label}", timings[label].samples, timings[label].error)
            for label in ("f32", "bf16")
            if label in timings
        ]
        yardstick = min(floats, key=lambda t: t.seconds).name if floats else "transformers"
        for rest in RESTS:
            peer = timings.get(_label("llama.cpp", rest))
            for precision in plan.precisions:
                work = "generation" if tokens == 1 else f"prompt of {tokens}"
                speed = GENERATION_SPEED if tokens == 1 else PROMPT_SPEEDS[precision]
                goals = [Goal(speed, yardstick)]
                if tokens == 1 or (tokens, precision) == (PROMPT_TOKENS, "fast"):
                    lead = GENERATION_LEAD if tokens == 1 else FAST_PROMPT_LEAD
                    goals.append(Goal(lead, _label("llama.cpp", rest)))
                yield Result(
                    {"model": name, "work": work, "rest": rest or "bf16", "precision": precision},
                    timings[_label(precision, rest)],
                    [*floats, *filter(None, [peer])],
                    goals,
                    tokens * 1e9,
                    "tokens/s",
                )


def measure(plan: Plan) -> Iterator[Result]:
    torch.set_num_threads(nibblas.threads())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    configs = checkpoints.llama(), checkpoints.gpt_oss(GPT_OSS_LAYERS)
    for name, config in zip(NAMES, configs, strict=True):
        if plan.models and name not in plan.models:
            continue
        course = _Course(plan, config.vocab_size)
        with checkpoints.checkpoint(config) as folder:
            if "torch" in plan.peers:  # too large to stay while the others take turns
                course.run(
                    {"f32": Transformers(checkpoints.expanded(folder, config, torch.float32))}
                )
                gc.collect()
            most_tokens = max(*course.jobs, SHORT_PROMPT_TOKENS + NEW_TOKENS)
            course.run(_runners(plan, folder, config, most_tokens))
            gc.collect()
        yield from _results(plan, name, course)
