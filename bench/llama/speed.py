"""Races llama.cpp with the back end against llama.cpp without it, on the same file."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gguf
import numpy as np

import nibblas
from bench.llama import NAMES, STOCK, UNREPACKED, files
from bench.llama.switch import back_end
from bench.models.llama_cpp import Model
from bench.plan import Plan
from bench.targets import Goal, Result, read
from bench.timing import FEWEST_ROUNDS, Amount, Contender, Timing, race
from bench.workloads import checked_error
from nibblas._formats import describe

DENSE, SPARSE = NAMES
TOKENS = 1, 16, 128, 512, 4096  # one token stands for generating
NEW_TOKENS = 8
BATCH_TOKENS = 512  # llama.cpp takes longer prompts in pieces, so this touches all its memory
LONG_PROMPT = 2048  # from here on, one round is steady enough
TOLERANCE = 0.3  # both round their activations, and a random router then picks other experts

GENERATING = Goal(1.1, STOCK)
LOADING, MEMORY = Goal(1 / 1.25, STOCK), Goal(1 / 1.05, STOCK)


class Case(NamedTuple):
    model: str
    type: str
    blocks: int
    recipe: files.Recipe
    speeds: dict[int, float]  # the targets of `fast`, by tokens


def _all_in(kind: str) -> files.Recipe:
    return lambda name, block: kind


def _experts_in(kind: str) -> files.Recipe:
    return lambda name, block: kind if "_exps" in name else "Q8_0"


USUAL = (
    Case(DENSE, "Q4_K_M", 4, files.q4_k_m, {16: 2.5, 512: 3}),
    Case(DENSE, "Q4_0", 4, _all_in("Q4_0"), {16: 3, 512: 3.5}),
    Case(DENSE, "Q8_0", 4, _all_in("Q8_0"), {16: 3.5, 512: 4.5}),
    Case(SPARSE, "Q4_K_M", 4, files.q4_k_m, {16: 2.2, 512: 4}),
    Case(SPARSE, "MXFP4", 4, _experts_in("MXFP4"), {16: 3, 512: 5}),
)


def other_types() -> Iterator[Case]:
    for kind in gguf.GGMLQuantizationType:
        with suppress(ValueError):  # nibblas has no such format
            describe(kind.name.lower())
            if all(case.type != kind.name for case in USUAL if case.model == DENSE):
                yield Case(DENSE, kind.name, 2, _all_in(kind.name), {})


def _architecture(case: Case) -> files.Architecture:
    """The vocabulary is cut as the blocks are, so that the head keeps its share of the work."""
    if case.model == DENSE:
        return files.llama(case.blocks, 4000 * case.blocks, 4096, 14336, (32, 8, 128))
    return files.qwen3_moe(case.blocks, 3168 * case.blocks, 2048, 768, (32, 4, 128), 128, 8)


def _seconds(model: Model, prompt: list[int]) -> float:
    start = time.perf_counter()
    model.logits(prompt)
    if len(prompt) > 1:
        return time.perf_counter() - start
    for token in range(1, NEW_TOKENS):  # left to itself, a random model repeats a token
        model.decode([token])
    return (time.perf_counter() - start) / NEW_TOKENS


def _with_shares(sample: Callable[[], float], shares: dict[str, object]) -> float:
    """Take a sample, and note where its time went."""
    before, start = nibblas.llama_cpp.usage(), time.perf_counter()
    seconds = sample()
    whole, after = time.perf_counter() - start, nibblas.llama_cpp.usage()
    spent = {step: (after[step].seconds - before[step].seconds) / whole for step in after}
    attention = spent["attention"]
    products = (
        sum(spent.values()) - attention - spent["norm"] - spent["lookup"] - spent["delegated"]
    )
    shares.update(products=products, attention=attention, rest=1 - products - attention)
    return seconds


def _bytes_read(path: Path) -> float:
    """For one token: all but the embeddings and the experts that it does not choose."""
    reader = gguf.GGUFReader(path)
    used = reader.get_field("qwen3moe.expert_used_count")
    return sum(
        float(tensor.n_bytes * (used.contents() / tensor.shape[2] if "_exps" in tensor.name else 1))
        for tensor in reader.tensors
        if tensor.name != "token_embd.weight"
    )


def _speeds(plan: Plan, case: Case, path: Path, vocabulary: int) -> Iterator[Result]:
    lengths = plan.rows or TOKENS
    load = partial(Model, path, vocabulary, max(*lengths, 2 * NEW_TOKENS), nibblas.threads())
    models = {STOCK: load(), UNREPACKED: load(repack=False)}
    for precision in plan.precisions:
        with back_end(), mock.patch.dict(os.environ, NIBBLAS_PRECISION=precision):
            models[precision] = load()
    rng = np.random.default_rng(plan.seed)
    warm_up = rng.integers(vocabulary, size=min(max(lengths), BATCH_TOKENS)).tolist()
    logits = {name: model.logits(warm_up).astype(np.float64) for name, model in models.items()}
    errors = {name: checked_error(name, logits[name], logits[STOCK], TOLERANCE) for name in models}

    for tokens in lengths:
        prompt = rng.integers(vocabulary, size=tokens).tolist()
        shares: dict[str, dict[str, object]] = {name: {} for name in models}
        contenders = [
            Contender(name, partial(_with_shares, partial(_seconds, model, prompt), shares[name]))
            for name, model in models.items()
            if name != UNREPACKED or tokens < LONG_PROMPT
        ]
        timings = race(contenders, 1 if tokens >= LONG_PROMPT else plan.rounds)
        others, ours = timings[: -len(plan.precisions)], timings[-len(plan.precisions) :]
        goals = [Goal(case.speeds.get(tokens, 1), STOCK)]
        if tokens == 1:
            others.append(Timing("read", [_bytes_read(path) / plan.ceilings.read_rate]))
        for timing in ours:
            timing.error = errors[timing.name]
            if tokens == 1:  # at the memory's limit, it need only be no slower
                limited = timing.speedup_over(others[-1]) >= read(0.85).speed
                goals = [Goal(1, STOCK) if limited else GENERATING]
            work = "generating" if tokens == 1 else f"prompt of {tokens}"
            yield Result(
                {"model": case.model, "type": case.type, "work": work, "precision": timing.name},
                timing,
                others,
                goals if timing.name == "fast" else [],
                tokens * 1e9,
                "tokens/s",
                details={"shares": shares[timing.name]},
            )


def _loading(plan: Plan, case: Case, path: Path) -> Iterator[Result]:
    times = Timing("nibblas"), Timing(STOCK)
    sizes = Amount("nibblas", unit="MB"), Amount(STOCK, unit="MB")
    for round in range(min(plan.rounds, FEWEST_ROUNDS)):
        tokens = BATCH_TOKENS if round == 0 else 1
        for engine, timing, size in zip(("nibblas", "stock"), times, sizes, strict=True):
            arguments = map(str, (path, engine, nibblas.threads(), tokens))
            printed = subprocess.check_output(
                [sys.executable, "-m", "bench.llama.load", *arguments]
            )
            seconds, megabytes = map(float, printed.split())
            timing.samples.append(seconds)
            size.samples = size.samples or [megabytes]
    for work, (ours, stock), goal in ("loading", times, LOADING), ("memory", sizes, MEMORY):
        yield Result({"model": case.model, "type": case.type, "work": work}, ours, [stock], [goal])


def measure(plan: Plan, cases: Iterable[Case]) -> Iterator[Result]:
    for case in cases:
        unwanted = plan.formats and not case.type.lower().startswith(tuple(plan.formats))
        if unwanted or (plan.models and case.model not in plan.models):
            continue
        architecture = _architecture(case)
        tier = mock.patch.dict(os.environ, NIBBLAS_ISA=nibblas.isa())
        with tier, tempfile.TemporaryDirectory() as folder:
            path = files.write(Path(folder, "model.gguf"), architecture, case.recipe)
            yield from _speeds(plan, case, path, architecture.vocabulary)
            if not plan.rows:
                yield from _loading(plan, case, path)
