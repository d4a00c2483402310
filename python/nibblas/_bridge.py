"""Does what the `nibblas` command hands over. cli/python.h describes the exchange."""

import dataclasses
import json
import os
import signal
import sys
import time
from typing import Any

from . import quantize_checkpoint, set_threads
from ._hub import find_model

USAGE, TROUBLE = 2, 3


def _interrupt_once() -> None:
    """Ctrl-C arrives twice: from the terminal, and through the command."""
    last = -1.0

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() > last + 1:
            last = time.monotonic()
            raise KeyboardInterrupt

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


def _serve(call: str, arguments: dict[str, Any]) -> None:
    # Whatever else is printed must not mix with the answers.
    with open(os.dup(1), "w", encoding="utf-8", errors="surrogateescape") as answers:
        os.dup2(2, 1)

        def answer(**members: object) -> None:
            print(json.dumps(members, ensure_ascii=False), file=answers, flush=True)

        def show_progress(done: int, total: int) -> None:
            answer(done=int(done), total=int(total))

        _interrupt_once()
        try:
            if call == "find_model":
                answer(result=os.fsdecode(find_model(arguments["model"])))
                return
            set_threads(arguments.pop("threads"))
            report = quantize_checkpoint(**arguments, progress=show_progress)
            answer(result=dataclasses.asdict(report))
        except (KeyboardInterrupt, ValueError, ImportError, OSError, MemoryError) as error:
            unsaid = "out of memory" if isinstance(error, MemoryError) else "interrupted"
            message = "; ".join([str(error) or unsaid, *getattr(error, "__notes__", [])])
            is_usage = isinstance(error, ValueError | ImportError | FileExistsError)
            answer(error=message, status=USAGE if is_usage else TROUBLE)


def main(call: str, *words: str) -> int:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    if call == "eval":
        from . import evaluation

        return evaluation.main(words)
    _serve(call, json.loads(*words))
    return 0
