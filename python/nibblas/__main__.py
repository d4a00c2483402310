"""The `nibblas` command, which is a native program inside the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from . import _core


def main() -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.environ["NIBBLAS_PYTHON"] = sys.executable  # for what the program hands back to Python
    os.execv(Path(_core.__file__).with_name("nibblas"), ["nibblas", *sys.argv[1:]])


if __name__ == "__main__":
    main()
