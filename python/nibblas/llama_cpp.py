"""nibblas as a back end of llama-cpp-python."""

import ctypes
import importlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from . import _core

__all__ = ["Usage", "enable", "usage"]

_PATH = Path(_core.__file__).with_name("libggml-nibblas.so")
_REBUILD = (
    "Install nibblas again with `pip install -Ccmake.define.NIBBLAS_LLAMA_CPP=PATH`, where PATH is"
    " vendor/llama.cpp in the source package of your llama-cpp-python."
)


class Usage(NamedTuple):
    """How often the back end has run one kind of step, and for how long in all."""

    calls: int
    seconds: float


def _llama() -> Any:
    """libllama. The package may hold a second copy of ggml, which this handle never finds."""
    try:
        return importlib.import_module("llama_cpp.llama_cpp")._lib
    except ModuleNotFoundError as error:
        if error.name != "llama_cpp":
            raise
        raise ImportError("nibblas.llama_cpp needs `pip install llama-cpp-python`") from error


@cache
def _back_end() -> ctypes.CDLL:
    _llama()
    if not _PATH.exists():
        raise RuntimeError(f"nibblas was built without llama.cpp's headers. {_REBUILD}")
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        raise RuntimeError(
            f"The back end was built for another ggml: {error}. {_REBUILD}"
        ) from None
    library.ggml_nibblas_refusal.restype = library.ggml_nibblas_usage.restype = ctypes.c_char_p
    return library


def enable() -> None:
    """Make the models that llama-cpp-python loads from now on use nibblas.

    Calling it again does nothing. It raises RuntimeError if the back end cannot run with the
    installed llama-cpp-python. Products are `fast` unless NIBBLAS_PRECISION is `accurate`.
    """
    library, llama = _back_end(), _llama()
    llama.llama_backend_init()
    if refusal := library.ggml_nibblas_refusal():
        raise RuntimeError(f"nibblas cannot join this llama-cpp-python: {refusal.decode()}")
    library.ggml_backend_init.restype = ctypes.c_void_p
    llama["ggml_backend_register"](ctypes.c_void_p(library.ggml_backend_init()))


def usage() -> dict[str, Usage]:
    """Return what the back end has run in this process, by kind of step."""
    totals: dict[str, Usage] = {}
    calls, nanoseconds = ctypes.c_int64(), ctypes.c_int64()
    read = _back_end().ggml_nibblas_usage
    while name := read(len(totals), ctypes.byref(calls), ctypes.byref(nanoseconds)):
        totals[name.decode()] = Usage(calls.value, nanoseconds.value / 1e9)
    return totals
