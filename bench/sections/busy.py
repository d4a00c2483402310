"""All the threads against one, while other processes want the same CPUs."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

import nibblas
from bench import targets
from bench.engines import ours
from bench.plan import SQUARE, Plan
from bench.targets import Goal, Result
from bench.timing import FEWEST_ROUNDS, Call, Timing
from bench.workloads import gaussian

NEIGHBOURS = 0, 1, 2, 4, 16
SAMPLE_SECONDS = 1  # many time slices
NEW_TOKENS = 16

Caller = Callable[[int], Call]  # from a number of threads to a job that uses them


@contextmanager
def _beside(neighbours: int) -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(neighbours):
            process = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(process.kill)
        yield


def _seconds(job: Call) -> float:
    done, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SAMPLE_SECONDS:
        job()
        done += 1
    return elapsed / done


def _on_threads(job: Call, threads: int) -> Call:
    nibblas.set_threads(threads)
    return job


def _llama_cpp(folder: str, threads: int) -> Caller:
    """SmolLM2-135M's blocks, whose many short steps are the worst case."""
    from bench.llama import files
    from bench.llama.switch import back_end
    from bench.models.llama_cpp import Model

    shape = files.llama(8, 4096, 576, 1536, (9, 3, 64))
    path = files.write(Path(folder, "model.gguf"), shape, lambda name, block: "Q8_0")
    with back_end():
        models = {count: Model(path, shape.vocabulary, 256, count) for count in (1, threads)}
    return lambda count: partial(models[count].generate, [1, 2], NEW_TOKENS)


def busy(plan: Plan) -> Iterator[Result]:
    """One row, and generating in llama.cpp, beside busy processes."""
    import torch

    from nibblas.nn import Linear

    threads, (outputs, inputs) = nibblas.threads(), (plan.shapes or [SQUARE])[0]
    weight = nibblas.pack(nibblas.quantize(gaussian(outputs, inputs), "mxfp4"))
    x, y = gaussian(1, inputs), np.empty((1, outputs), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        callers: dict[str, Caller] = {
            "C": partial(_on_threads, ours.matmul(x, weight, "accurate", y)),
            "PyTorch": partial(_on_threads, partial(Linear(weight), torch.tensor(x))),
            "llama.cpp": _llama_cpp(folder, threads),
        }
    for neighbours in NEIGHBOURS if threads > 1 else ():
        for name, caller in callers.items():
            alone, together = Timing("one thread"), Timing("nibblas")
            with _beside(neighbours):
                for _ in range(min(plan.rounds, FEWEST_ROUNDS)):
                    alone.samples.append(_seconds(caller(1)))
                    together.samples.append(_seconds(caller(threads)))
            goals = [Goal(targets.WHEN_BUSY, alone.name)] if neighbours else []
            yield Result({"caller": name, "busy processes": neighbours}, together, [alone], goals)
