"""The command `nibblas eval`."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from .._settings import set_threads
from . import _chart, _report
from ._evaluate import DEVICES, LOADERS, TOKENS, WINDOW, Evaluation, evaluations

_MOST_THREADS = 1024


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nibblas eval",
        description="Measure how far quantized models' predictions are from the original's: "
        "KL divergence, top-1 agreement and perplexity. A model is a folder, a GGUF file, or a "
        "hub id such as owner/name or owner/name/file.gguf.",
    )
    add = parser.add_argument
    add("outputs", nargs="+", metavar="OUT", help="with several, loss is drawn against size")
    add("--against", required=True, metavar="MODEL", help="the original")
    add("--text", metavar="FILE", help="plain text or JSON lines (default: Python's reference)")
    add("--tokens", type=int, default=TOKENS, metavar="N", help=f"in all (default: {TOKENS})")
    add(
        "--window",
        type=int,
        default=WINDOW,
        metavar="N",
        help=f"tokens at once (default: {WINDOW})",
    )
    add("--loader", choices=LOADERS, help="what runs the outputs that are not GGUF")
    add("--device", choices=DEVICES, help="(default: a GPU if there is one)")
    add(
        "--threads",
        type=_thread_count,
        metavar="N",
        help="(default: the CPUs that this process may use)",
    )
    add("--cache", metavar="FOLDER", help="keep the original's predictions here for later runs")
    add("--chart", type=_chart_file, metavar="FILE.svg", help="draw loss against size")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _thread_count(word: str) -> int:
    if not (word.isdecimal() and 1 <= int(word) <= _MOST_THREADS):
        raise argparse.ArgumentTypeError(f"{word!r} is not a number from 1 to {_MOST_THREADS}")
    return int(word)


def _chart_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix.lower() != ".svg":
        raise argparse.ArgumentTypeError(f"the chart is SVG, so {name!r} must end in .svg")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


class _Bar:
    """The same bar as the other commands'."""

    def __init__(self) -> None:
        self._began: float | None = None

    def __call__(self, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            return
        self._began = self._began or time.monotonic()
        seconds = round((time.monotonic() - self._began) * (total - done) / max(done, 1))
        left = f"{seconds // 60}:{seconds % 60:02}" if done else "-:--"
        line = (
            f"evaluating [{'#' * (40 * done // total):-<40}] {100 * done // total:3}%  {left} left"
        )
        columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
        print(f"\r{line[: columns - 1]}\x1b[K", end="", file=sys.stderr, flush=True)

    def erase(self) -> None:
        if self._began:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def main(argv: Sequence[str]) -> int:
    """Run the command on the words after `eval`, and return its exit status."""
    try:
        options = vars(_parser().parse_intermixed_args(argv))
    except SystemExit as end:
        return int(end.code or 0)
    is_json, chart, bar = options.pop("json"), options.pop("chart"), _Bar()
    if threads := options.pop("threads"):
        set_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)  # for PyTorch, which is yet to be imported
    found: Evaluation | None = None
    try:
        try:
            with redirect_stdout(sys.stderr):  # what the loaders print must stay out of the JSON
                for found in evaluations(**options, progress=bar):  # noqa: B007
                    pass
        finally:  # what is finished is worth printing, even if a later output fails
            bar.erase()
            if found:
                _show(found, is_json, chart)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ValueError, ImportError, OSError, MemoryError) as error:
        print(f"nibblas: {_report.printable(_message(error))}", file=sys.stderr)
        return 2 if isinstance(error, ValueError | ImportError) else 3
    return 0


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or "out of memory"


def _show(evaluation: Evaluation, is_json: bool, chart: Path | None) -> None:
    print(_report.as_json(evaluation) if is_json else _report.table(evaluation))
    if len(evaluation.scores) > 1 and not is_json:
        print(f"\n{_chart.in_characters(evaluation)}")
    if chart:
        chart.write_text(_chart.as_svg(evaluation), encoding="utf-8")
