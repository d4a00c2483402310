"""ggml, through the graphs of ggml.c."""

import ctypes
import math
import os
import subprocess
import sysconfig
import tempfile
import weakref
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache, partial
from itertools import count
from pathlib import Path

import numpy as np

from bench.engines import Engine, Product
from bench.native import declare
from bench.timing import Contender, rotation
from bench.workloads import (
    CHECKED_TOKENS,
    PEER_TOLERANCE,
    Array,
    Batch,
    Layer,
    Model,
    checked_error,
    checked_outputs,
    cold_copies,
)

GGUF_FORMATS = [
    *["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl"],
    *["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"],
]
TYPES = {
    **{format: format.replace("_k", "_K") for format in GGUF_FORMATS},
    "f32": "f32",
    "mxfp4": "mxfp4",
    "nvfp4": "nvfp4",
    "int4-g32": "q4_0",
    "uint4-g32-offset": "q4_1",
    "int8-g32": "q8_0",
    "fp8-tensor": "f8_e4m3",
    "bf16": "bf16",
    "f16": "f16",
}

GRAPH_BYTES = 8 << 20
MOST_NODES = 48  # within ggml.c's MOST_TENSORS

# /proc/cpuinfo's flags, and ggml's names for them.
_AVX2 = {"avx2": "avx2", "fma": "fma", "f16c": "f16c"}
_CAPPED = {"avx2": _AVX2, "avxvnni": _AVX2 | {"avx_vnni": "avx_vnni"}}
_FEATURES = _CAPPED["avxvnni"] | {
    "avx512f": "avx512",
    "avx512_vnni": "avx512_vnni",
    "avx512_bf16": "avx512_bf16",
    "amx_int8": "amx_int8",
    "asimd": "neon",
    "asimddp": "dotprod",
    "i8mm": "matmul_int8",
}

_SIGNATURES = {
    "ggml_version": (c_char_p,),
    "ggml_type_name": (c_char_p, c_int),
    "ggml_blck_size": (c_int64, c_int),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "quantize": (None, c_int, c_void_p, c_void_p, c_int64, c_int64, c_int),
    "dequantize": (None, c_int, c_void_p, c_void_p, c_int64),
    "load_weight": (c_void_p, c_int, c_void_p, c_int64, c_int64, c_int64),
    "dense_graph": (c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int64),
    "experts_graph": (c_void_p, c_void_p, c_void_p, c_void_p),
    "run": (None, c_void_p),
    "destroy": (None, c_void_p),
}


@cache
def _shim() -> ctypes.CDLL:
    """Compile ggml.c against the ggml in use, whose headers must match its libraries."""
    prefix = Path(os.environ.get("GGML_PREFIX", sysconfig.get_path("platlib"))).resolve()
    libraries = next(prefix.glob("lib*/libggml-cpu.so"), None)
    if libraries is None:
        raise SystemExit(
            f"there is no ggml under {prefix}: install llama-cpp-python, or use --ggml"
        )
    with tempfile.TemporaryDirectory() as folder:
        shim = Path(folder, "shim.so")
        flags = "-O2", "-shared", "-fPIC", "-fopenmp", f"-I{prefix}/include", "-o", shim
        links = libraries, libraries.with_stem("libggml-base"), f"-Wl,-rpath,{libraries.parent}"
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), *links], check=True)
        return declare(ctypes.CDLL(str(shim)), _SIGNATURES)


def start(isa: str | None, threads: int) -> str:
    """Refuse a ggml whose instructions are not this CPU's, or AVX2's under that cap."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wanted = flags & set(_CAPPED.get(isa or "", _FEATURES))
    _shim().start(threads)
    built = {flag for flag, name in _FEATURES.items() if _shim()[f"ggml_cpu_has_{name}"]()}
    if missing := ", ".join(sorted(wanted - built)):
        raise SystemExit(f"ggml was built without {missing}, and would be too easy to beat")
    if extra := ", ".join(sorted(built - wanted)):
        raise SystemExit(f"ggml was built with {extra}: give --ggml a build without")
    return str(_shim().ggml_version().decode())


class _Object:
    """A weight or a graph of ggml.c, which keeps what it points into alive."""

    def __init__(self, pointer: int, *borrowed: object) -> None:
        self._as_parameter_ = c_void_p(pointer)
        self._borrowed = borrowed
        weakref.finalize(self, _shim().destroy, pointer)


class Blocks:
    """Floats [..., K] in one of ggml's types, by ggml's own quantizer."""

    def __init__(self, format: str, floats: Array, threads: int) -> None:
        self.type = _type(format)
        self.floats = floats.astype(np.float32)
        *outer, self.columns = floats.shape
        self.data = np.empty((*outer, _shim().ggml_row_size(self.type, self.columns)), np.uint8)
        pointers = self.floats.ctypes, self.data.ctypes
        rows = floats.size // self.columns
        self.quantize = partial(_shim().quantize, self.type, *pointers, rows, self.columns, threads)
        self.quantize()

    def decode(self, data: Array) -> Array:
        floats = np.empty((*data.shape[:-1], self.columns), np.float32)
        _shim().dequantize(self.type, data.ctypes, floats.ctypes, floats.size)
        return floats

    def weight(self, data: Array) -> _Object:
        experts, rows = (1, *data.shape)[-3:-1]
        return _Object(_shim().load_weight(self.type, data.ctypes, experts, rows, self.columns))


def _type(format: str) -> int:
    return next(type for type in count() if _shim().ggml_type_name(type) == TYPES[format].encode())


def load(layer: Layer, cold: bool, threads: int) -> list[Engine]:
    format, (outputs, inputs) = layer.quantized.format, layer.floats.shape
    if format not in TYPES or inputs % _shim().ggml_blck_size(_type(format)):
        return []
    blocks = Blocks(format, layer.floats, threads)
    # Small layers share a graph, as in a model, and so share the cost of starting one.
    size = blocks.data.nbytes
    nodes = min(math.ceil(GRAPH_BYTES / size), MOST_NODES) if cold else 1
    graphs = cold_copies(size * nodes) if cold else 1
    groups = [[blocks.weight(blocks.data) for _ in range(nodes)] for _ in range(graphs)]

    def bind(x: Array) -> Product:
        y = np.empty((len(x), outputs), np.float32)
        calls = []
        for weights in groups:
            pointers = (c_void_p * nodes)(*(weight._as_parameter_ for weight in weights))
            graph = _shim().dense_graph(pointers, nodes, x.ctypes, y.ctypes, len(x))
            calls.append(partial(_shim().run, _Object(graph, weights, x, y)))
        calls[0]()
        return Product(calls, y, jobs=nodes)

    return [Engine("ggml", bind, blocks.decode(blocks.data[checked_outputs(outputs)]))]


class _Batch(ctypes.Structure):
    _fields_ = (("arrays", c_void_p * 6), ("numbers", c_int64 * 3))


class Experts:
    """Copies of a model's experts."""

    def __init__(self, model: Model, format: str, threads: int) -> None:
        both = [Blocks(format, floats, threads) for floats in model.floats()]
        self.decoded = [blocks.decode(blocks.data) for blocks in both]
        stacks = [model.stacked(blocks.data) for blocks in both]
        copies = range(cold_copies(stacks[0].nbytes))
        self.copies = [list(map(Blocks.weight, both, stacks)) for _ in copies]

    def contender(self, batch: Batch) -> Contender:
        y, model = batch.empty_result(), batch.model

        def graph(ids: Array, weights: list[_Object]) -> _Object:
            arrays = batch.x, y, batch.weights if batch.fused else None, *model.biases(), ids
            pointers = tuple(None if array is None else array.ctypes.data for array in arrays)
            inputs = _Batch(pointers, (len(y), model.top_k, model.clamped))
            return _Object(_shim().experts_graph(*weights, ctypes.byref(inputs)), weights, arrays)

        calls = [partial(_shim().run, graph(ids, w)) for ids in batch.routings for w in self.copies]
        calls[0]()
        expected = batch.expected(*self.decoded)
        error = checked_error("ggml", y[:CHECKED_TOKENS], expected, PEER_TOLERANCE)
        return Contender("ggml", rotation(calls, turns=count(1)), error)
