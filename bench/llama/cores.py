"""Simulates llama.cpp with the back end on 64 cores: `python -m bench.llama.cores`.

cores.c says how. Nothing here is a measurement of such a machine.
"""

import argparse
import ctypes
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

import nibblas
from bench.llama import NAMES, files
from bench.models.llama_cpp import library

SIMULATOR = Path(nibblas._core.__file__).parents[1] / "libnibblas_cores.so"
CORES, BLOCKS, CONTEXT = 64, 2, 512
VOCABULARY = 2048  # the least head that has a panel for every core
REPEATS = {1: 12, 16: 8, 512: 3}  # by tokens

ARCHITECTURES = dict(
    zip(
        NAMES,
        (
            files.llama(BLOCKS, VOCABULARY, 4096, 14336, (32, 8, 128)),
            files.qwen3_moe(BLOCKS, VOCABULARY, 2048, 768, (32, 4, 128), 128, 8),
        ),
        strict=True,
    )
)


def _start_simulator() -> ctypes.CDLL:
    """It must come before libgomp, and ggml's symbols must then be in its scope."""
    if os.environ.get("LD_PRELOAD") != str(SIMULATOR):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": str(SIMULATOR)})
    llama = ctypes.CDLL(library().llama_cpp._lib._name, os.RTLD_GLOBAL)
    simulator = ctypes.CDLL(str(SIMULATOR))
    simulator.ggml_backend_init.restype = ctypes.c_void_p
    simulator.ggml_nibblas_usage.restype = ctypes.c_char_p
    llama.ggml_backend_register(ctypes.c_void_p(simulator.ggml_backend_init()))
    return simulator


def _usage(simulator: ctypes.CDLL) -> Counter[str]:
    """The nanoseconds of each kind of step so far."""
    totals: Counter[str] = Counter()
    calls, spent = ctypes.c_int64(), ctypes.c_int64()
    while name := simulator.ggml_nibblas_usage(len(totals), *map(ctypes.byref, (calls, spent))):
        totals[name.decode()] = spent.value
    return totals


def _decode(context: Any, first: int, end: int) -> None:
    """Every token gets logits, or the last block would skip its MLP."""
    llama = library()
    llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, first, -1)
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=CONTEXT)[first:end]
    batch = llama.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for i, token in enumerate(tokens):
        batch.token[i], batch.pos[i], batch.logits[i] = token, first + i, True
        batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
    if llama.llama_decode(context, batch):
        raise SystemExit("llama.cpp failed to decode")
    llama.llama_batch_free(batch)


def _simulate(simulator: ctypes.CDLL, context: Any, tokens: int) -> None:
    def run(in_turn: bool, forgets: bool = False) -> Counter[str]:
        before = _usage(simulator)
        simulator.cores_begin(in_turn, forgets)
        _decode(context, CONTEXT - tokens, CONTEXT)
        return _usage(simulator) - before

    def settled(threads: int) -> Counter[str]:
        library().llama_set_n_threads(context, threads, threads)
        return [run(True, i == 0) for i in range(REPEATS[tokens])][-1]

    alone, work, taken = settled(1), settled(CORES), run(False)
    barriers = simulator.cores_begin(False, False) / BLOCKS
    print(f"  {tokens} tokens, with {barriers:.0f} barriers a block")
    for steps in alone, work, taken:
        steps["all"] = steps.total()
    for step, time in taken.items():
        busy, ideal = (steps[step] / CORES / time for steps in (work, alone))
        each = time / BLOCKS / 1e3
        print(f"    {step:16}{each:8.1f} us, {busy:4.0%} busy, {ideal:4.0%} efficient")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.llama.cores", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("-r", "--rows", nargs="+", type=int, choices=REPEATS, default=REPEATS)
    arguments = parser.parse_args()
    simulator, llama = _start_simulator(), library()
    for name in arguments.model:
        with tempfile.TemporaryDirectory() as folder:
            path = files.write(Path(folder, "model.gguf"), ARCHITECTURES[name], files.q4_k_m)
            model = llama.llama_model_load_from_file(
                bytes(path), llama.llama_model_default_params()
            )
        settings = llama.llama_context_default_params()
        settings.n_ctx = CONTEXT
        context = llama.llama_init_from_model(model, settings)
        _decode(context, 0, CONTEXT)
        print(f"{name} in Q4_K_M, simulated on {CORES} cores")
        for tokens in arguments.rows:
            _simulate(simulator, context, tokens)
        llama.llama_free(context)
        llama.llama_model_free(model)


if __name__ == "__main__":
    main()
