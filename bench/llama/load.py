"""Loads a model in a fresh process: `python -m bench.llama.load FILE ENGINE THREADS TOKENS`.

ENGINE is stock or nibblas. It prints the seconds until the first token's logits, and then the peak
memory in MB after a prompt of TOKENS.
"""

import re
import sys
import time
from pathlib import Path

import nibblas
from bench.models.llama_cpp import Model, library

CONTEXT_TOKENS = 512


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def main(path: str, engine: str, threads: str, tokens: str) -> None:
    library()
    if engine == "nibblas":
        nibblas.llama_cpp.enable()
    before, start = megabytes("VmRSS"), time.perf_counter()
    model = Model(Path(path), 1, CONTEXT_TOKENS, int(threads))
    model.logits([0])
    seconds = time.perf_counter() - start
    model.logits(list(range(int(tokens))))
    print(seconds, megabytes("VmHWM") - before)


if __name__ == "__main__":
    main(*sys.argv[1:])
