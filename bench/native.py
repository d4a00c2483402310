"""The machine's ceilings, as contenders, and the rest of native.c."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import nibblas
from bench.timing import Contender, workers_apart
from bench.workloads import Array

KINDS = range(4)  # ceiling_kind


def declare(library: ctypes.CDLL, signatures: Mapping[str, Sequence[Any]]) -> ctypes.CDLL:
    """Give each function its result type, then its argument types."""
    for name, (result, *arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@cache
def _library() -> ctypes.CDLL:
    path = Path(nibblas.__file__).parent.with_name("libnibblas_bench.so")
    if not path.exists():
        raise SystemExit(f"{path} is missing: run `make bench`, which builds it")
    return declare(
        ctypes.CDLL(str(path)),
        {
            "bench_start_reader": (c_bool, c_int),
            "bench_read_rate": (c_double,),
            "bench_kind_name": (c_char_p, c_int),
            "bench_kind_for": (c_int, c_char_p, c_char_p, c_bool),
            "bench_multiply_rate": (c_double, c_char_p, c_int, c_int),
            "bench_copy": (None, c_void_p, c_void_p, c_size_t, c_int),
            "bench_small_product": (
                c_double,
                c_char_p,
                c_int,
                c_char_p,
                c_bool,
                c_int,
                *[c_void_p] * 3,
            ),
        },
    )


class Ceilings:
    """What this machine can do with nibblas' present tier and thread count.

    The ceilings drift with the neighbours' load, so they race with the kernel.
    """

    def __init__(self) -> None:
        self._isa, threads = nibblas.isa().encode(), nibblas.threads()
        memcpy(*np.zeros((2, 1)))  # starts the threads, so that they can be placed
        with workers_apart():
            if not _library().bench_start_reader(threads):
                raise MemoryError("no memory to measure the read ceiling with")
            self.multiply_rates: dict[str, float] = {
                _library().bench_kind_name(kind).decode(): max(
                    _library().bench_multiply_rate(self._isa, kind, threads) for _ in range(9)
                )
                for kind in KINDS
            }
            self.read_rate: float = max(_library().bench_read_rate() for _ in range(5))

    def read(self, weight_bytes: float) -> Contender:
        """Reading the weights and nothing else."""
        return Contender("read", lambda: weight_bytes / float(_library().bench_read_rate()))

    def multiply(self, format: str, precision: str, operations: float) -> list[Contender]:
        """Multiplying and nothing else, with the kernel's instruction, where its rate is known."""

        def seconds(kind: int) -> float:
            rate = _library().bench_multiply_rate(self._isa, kind, nibblas.threads())
            return operations / float(rate)

        names = list(self.multiply_rates)
        kinds = {
            "multiply": _library().bench_kind_for(self._isa, format.encode(), precision == "fast")
        }
        if names[kinds["multiply"]] in ("f32", "bf16"):  # their target is set against f32
            kinds["f32"] = names.index("f32")
        known = {name: kind for name, kind in kinds.items() if self.multiply_rates[names[kind]]}
        return [Contender(name, partial(seconds, kind)) for name, kind in known.items()]


def memcpy(to: Array, source: Array) -> None:
    """Copy with as many threads as nibblas has."""
    _library().bench_copy(to.ctypes, source.ctypes, to.nbytes, nibblas.threads())


def small_product(format: str, precision: str, weights: Array, x: Array, y: Array) -> float:
    """Quantize square bf16 weights, and return the seconds that one product takes from C."""
    settings = nibblas.isa().encode(), nibblas.threads(), format.encode(), precision == "fast"
    arrays = weights.ctypes, x.ctypes, y.ctypes
    if not (seconds := _library().bench_small_product(*settings, len(weights), *arrays)):
        raise SystemExit(f"the {format} product failed from C")
    return float(seconds)
