"""Loads a model in a fresh process: `python -m bench.llama.load FILE THREADS stock|nibblas`.

It prints the seconds until the first token's logits, and the peak memory in MB after a prompt.
"""

import re
import sys
import time
from pathlib import Path

import nibblas
from bench.models.llama_cpp import Model, library

PROMPT_TOKENS = 512


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(path: str, threads: str, engine: str) -> None:
    library()
    if engine == "nibblas":
        nibblas.llama_cpp.enable()
    before, start = megabytes("VmRSS"), time.perf_counter()
    model = Model(Path(path), 1, PROMPT_TOKENS, int(threads))
    model.logits([0])
    seconds = time.perf_counter() - start
    model.logits(list(range(PROMPT_TOKENS)))
    print(seconds, megabytes("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
