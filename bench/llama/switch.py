"""Lets one process hold models with the back end and models without."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import nibblas
from bench.models.llama_cpp import library


@contextmanager
def back_end() -> Iterator[None]:
    """Models and contexts that are made in here use nibblas for as long as they live."""
    llama = library().llama_cpp._lib
    nibblas.llama_cpp.enable()
    try:
        yield
    finally:
        find = llama["ggml_backend_reg_by_name"]
        find.restype = ctypes.c_void_p
        llama["ggml_backend_unload"](ctypes.c_void_p(find(b"nibblas")))
