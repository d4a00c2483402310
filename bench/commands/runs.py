"""Runs the commands that are compared, and prints tables."""

import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path


def quantize(
    command: str, model: Path, out: Path, format: str, rounding: str, *options: str
) -> list[str]:
    return [
        command,
        "quantize",
        str(model),
        "-o",
        str(out),
        "--format",
        format,
        "--rounding",
        rounding,
        *options,
    ]


def seconds(words: Sequence[str], out: Path) -> float:
    """The time of one whole process, which starts without `out` and with nothing to flush."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    start = time.perf_counter()
    subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def verdict(text: str, is_met: bool) -> str:
    return text if is_met else f"{text} ✗"
