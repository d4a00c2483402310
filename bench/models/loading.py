"""The time and memory of loading, measured in a process of its own, which runs this module."""

import gc
import json
import os
import re
import select
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import nibblas.hf
from bench.models import NAMES, checkpoints
from bench.plan import Plan
from bench.targets import Goal, Result
from bench.timing import FEWEST_ROUNDS, Amount, Call, Timing

LOAD_SPEED = Goal(1 / 3, "reading")
MEMORY_SHARE, MEMORY_SLACK = 1.05, 200e6  # of the checkpoint's size, and bytes on top
GPT_OSS_MEMORY = 12.5 * 2**30
GPT_OSS_DEPTHS = 2, 4
PROMPT_TOKENS, NEW_TOKENS = 512, 8
POLL_SECONDS = 0.002


def _evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _time(folder: Path, cached: bool) -> list[list[float]]:
    """Return the seconds of loading and of reading the file into memory, round by round."""
    path = folder / "model.safetensors"
    jobs: list[Call] = [partial(nibblas.hf.load, folder), partial(np.fromfile, path, np.uint8)]
    samples: list[list[float]] = [[], []]
    for _ in range(FEWEST_ROUNDS):
        for job, seconds in zip(jobs, samples, strict=True):
            gc.collect()  # unmaps the last model's file
            if not cached:
                _evict(path)
            start = time.perf_counter()
            result = job()
            seconds.append(time.perf_counter() - start)
            del result
    return samples


def _private_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", status)))


def _run(folder: Path, config: Any) -> tuple[int, dict[str, list[list[float]]]]:
    """Return the peak private memory above that of the imports, and what `_time` gives."""
    command = [sys.executable, "-m", __name__, folder, config.architectures[0], nibblas.threads()]
    environment = {name: value for name, value in os.environ.items() if name != "GLIBC_TUNABLES"}
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    ) as child:
        assert child.stdin and child.stdout  # noqa: PT018
        child.stdout.readline()
        bare = peak = _private_bytes(child.pid)
        child.stdin.close()
        while not select.select([child.stdout], [], [], POLL_SECONDS)[0]:
            peak = max(peak, _private_bytes(child.pid))
        return peak - bare, json.loads(child.stdout.read())


def _memory(name: str, peak: float, size: float, **limits: float) -> Result:
    limits["limit"] = MEMORY_SHARE * size + MEMORY_SLACK
    return Result(
        {"model": name, "work": f"memory, files {size / 1e6:.0f} MB"},
        Amount("nibblas", [peak / 1e6], unit="MB"),
        [Amount(label, [limit / 1e6], unit="MB") for label, limit in limits.items()],
        [Goal(1, label) for label in limits],
    )


def measure(plan: Plan) -> Iterator[Result]:
    llama, gpt_oss = NAMES
    cases = [(llama, llama, checkpoints.llama())] + [
        (gpt_oss, f"{gpt_oss}, {depth} layers", checkpoints.gpt_oss(depth))
        for depth in GPT_OSS_DEPTHS
    ]
    peaks, sizes = [], []
    for model, name, config in cases:
        if plan.models and model not in plan.models:
            continue
        with checkpoints.checkpoint(config) as folder:
            most, times = _run(folder, config)
            peaks.append(most)
            sizes.append((folder / "model.safetensors").stat().st_size)
        for source, (ours, reading) in times.items():
            case: dict[str, object] = {"model": name, "work": f"load from {source}"}
            others = [Timing(LOAD_SPEED.of, reading)]
            yield Result(case, Timing("nibblas", ours), others, [LOAD_SPEED], sizes[-1], "GB/s")
        yield _memory(name, peaks[-1], sizes[-1])
    if not plan.models or gpt_oss in plan.models:
        lines = (statistics.linear_regression(GPT_OSS_DEPTHS, y[-2:]) for y in (peaks, sizes))
        peak, size = (slope * checkpoints.GPT_OSS_LAYERS + start for slope, start in lines)
        yield _memory(f"{gpt_oss}, extrapolated", peak, size, laptop=GPT_OSS_MEMORY)


def _child(folder: str, architecture: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    getattr(transformers, architecture)  # the last of the imports
    print(flush=True)
    sys.stdin.read()  # until the parent has taken its baseline
    model: Any = nibblas.hf.load(folder)
    model.generate(torch.arange(PROMPT_TOKENS)[None], max_new_tokens=NEW_TOKENS)
    print(flush=True)
    del model
    times = {source: _time(Path(folder), source != "disk") for source in ("disk", "page cache")}
    print(json.dumps(times))


if __name__ == "__main__":
    _child(*sys.argv[1:])
