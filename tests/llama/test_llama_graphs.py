"""Weights and graphs through ggml's own API, in the ways that no model here uses them."""

import ctypes
import math
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np
import pytest
from llama_support import counting

import nibblas
from bench.llama import files
from bench.llama.switch import back_end
from bench.models.llama_cpp import library

TYPES = gguf.GGMLQuantizationType
NAMES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"
KINDS = [TYPES[name] for name in NAMES.split()]
WEIGHTS_USAGE = 1


class Settings(ctypes.Structure):
    _fields_ = ("bytes", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("no_alloc", ctypes.c_bool)


def call(name, *arguments):
    """Calls ggml_`name`. Integers and pointers all fit a register, and so need no more types."""

    def convert(value):
        if isinstance(value, np.ndarray):
            return ctypes.c_void_p(value.ctypes.data)
        if isinstance(value, float):
            return ctypes.c_float(value)
        return ctypes.c_int64(value) if isinstance(value, int) else value

    function = library().llama_cpp._lib[f"ggml_{name}"]
    function.restype = ctypes.c_int64
    return function(*map(convert, arguments))


class Graph:
    """Weights in the back end's buffers, and a scheduler for it and the CPU."""

    def __init__(self, stack):
        self._stack, self._rng = stack, np.random.default_rng(0)
        self._context = self._new_context()
        self._back_ends = [
            self._keep(call("backend_init_by_name", name, None), "backend_free")
            for name in (b"nibblas", b"CPU")
        ]
        self.packed = call("backend_dev_buffer_type", call("backend_dev_by_name", b"nibblas"))

    def _keep(self, handle, release):
        assert handle
        self._stack.callback(call, release, handle)
        return handle

    def _new_context(self):
        return self._keep(call("init", Settings(1 << 20, None, True)), "free")

    def __getattr__(self, operation):
        return lambda *arguments: call(operation, self._context, *arguments)

    def tensor(self, data, shape, kind, buffers=None):
        context = self._new_context()
        tensor = call("new_tensor", context, kind, len(shape), np.array(shape[::-1]))
        buffers = buffers or call("backend_cpu_buffer_type")
        buffer = call("backend_alloc_ctx_tensors_from_buft", context, buffers)
        if buffers == self.packed:
            call("backend_buffer_set_usage", buffer, WEIGHTS_USAGE)
        self._keep(buffer, "backend_buffer_free")
        call("backend_tensor_set", tensor, data, 0, data.nbytes)
        return tensor

    def floats(self, *shape):
        values = self._rng.standard_normal(shape, np.float32)
        return self.tensor(values, shape, TYPES.F32), values

    def blocks(self, kind, *shape):
        values = self._rng.standard_normal((int(np.prod(shape[:-1])), shape[-1]), np.float32)
        return files.quantized(values / np.float32(shape[-1] ** 0.5), kind)

    def weight(self, kind, *shape):
        blocks = self.blocks(kind, *shape)
        values = gguf.dequantize(blocks, kind).reshape(shape).astype(np.float64)
        return self.tensor(blocks, shape, kind, self.packed), values

    def run(self, *outputs):
        graph = self.new_graph()
        for output in outputs:
            call("set_output", output)
            call("build_forward_expand", graph, output)
        scheduler = call("backend_sched_new", np.array(self._back_ends), None, 2, 2048, 0, 1)
        self._keep(scheduler, "backend_sched_free")
        with counting() as self.steps:
            assert ctypes.c_int(call("backend_sched_graph_compute", scheduler, graph)).value == 0
        return [read(output).view(np.float32) for output in outputs]


def read(tensor, offset=0, size=None):
    data = np.empty(size or call("nbytes", tensor), np.uint8)
    call("backend_tensor_get", tensor, data, offset, data.size)
    return data


def assert_close(result, expected, bound=2e-4):
    assert np.linalg.norm(result - expected.ravel()) < bound * np.linalg.norm(expected)


@pytest.fixture
def graph(monkeypatch):
    monkeypatch.setenv("NIBBLAS_PRECISION", "accurate")
    with back_end(), ExitStack() as stack:
        yield Graph(stack)


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_each_type_is_multiplied_and_reads_back_as_it_was(graph, kind):
    blocks = graph.blocks(kind, 2, 37, 256)
    weight, (x, inputs) = (
        graph.tensor(blocks, (2, 37, 256), kind, graph.packed),
        graph.floats(2, 3, 256),
    )
    (y,) = graph.run(graph.mul_mat(weight, x))
    assert_close(y, inputs @ gguf.dequantize(blocks, kind).reshape(2, 37, 256).swapaxes(1, 2))
    assert graph.steps == {"product": 1}
    for offset, size in (0, blocks.size), (5, 3), (blocks.size // 3 + 1, blocks.size // 2):
        assert np.array_equal(read(weight, offset, size), blocks.ravel()[offset : offset + size])


def test_a_weight_is_copied_out_as_ggmls_blocks(graph):
    blocks = graph.blocks(TYPES.Q4_K, 8, 256)
    copy = graph.tensor(np.zeros_like(blocks), (8, 256), TYPES.Q4_K)
    call("backend_tensor_copy", graph.tensor(blocks, (8, 256), TYPES.Q4_K, graph.packed), copy)
    assert np.array_equal(read(copy), blocks.ravel())


@pytest.mark.parametrize(("first", "step"), [(0, "delegated"), (4, "product")])
def test_a_weight_may_be_written_in_pieces(graph, first, step):
    (weight, values), (x, inputs) = graph.weight(TYPES.Q8_0, 8, 64), graph.floats(3, 64)
    piece = graph.blocks(TYPES.Q8_0, 4, 64)
    call("backend_tensor_set", weight, piece, first * piece.shape[1], piece.size)
    values[first : first + 4] = gguf.dequantize(piece, TYPES.Q8_0)
    assert_close(*graph.run(graph.mul_mat(weight, x)), inputs @ values.T, 2e-2)
    assert graph.steps == {step: 1}


def test_views_of_a_weight(graph):
    weight, values = graph.weight(TYPES.Q8_0, 12, 64)
    (x, inputs), (halves, half_inputs) = graph.floats(3, 5, 64), graph.floats(5, 32)
    rows, stack, columns = graph.run(
        graph.mul_mat(graph.view_2d(weight, 64, 5, 68, 2 * 68), x),
        graph.mul_mat(graph.reshape_3d(weight, 64, 4, 3), x),
        graph.mul_mat(graph.view_2d(weight, 32, 12, 68, 34), halves),
    )
    assert_close(rows, inputs @ values[2:7].T)
    assert_close(stack, inputs @ values.reshape(3, 4, 64).swapaxes(1, 2))
    assert_close(columns, half_inputs @ values[:, 32:].T, 2e-2)
    assert graph.steps == {"product": 2, "delegated": 1}


def test_a_stack_is_broadcast_over_a_permuted_input(graph):
    (weight, values), (x, inputs) = graph.weight(TYPES.Q4_0, 2, 7, 32), graph.floats(2, 5, 4, 32)
    (y,) = graph.run(graph.mul_mat(weight, graph.permute(x, 0, 2, 1, 3)))
    assert_close(y, inputs.swapaxes(1, 2) @ values.repeat(2, 0).swapaxes(1, 2))
    assert graph.steps == {"product": 1}


def test_rows_of_a_packed_weight_can_be_looked_up(graph):
    (weight, values), ids = graph.weight(TYPES.Q6_K, 9, 256), np.array([8, 0, 3], np.int32)
    (rows,) = graph.run(graph.get_rows(weight, graph.tensor(ids, (3,), TYPES.I32)))
    assert np.array_equal(rows, values[ids].ravel())


def test_a_weight_that_the_graph_changes_is_multiplied_as_changed(graph):
    (weight, values), (x, inputs) = graph.weight(TYPES.F32, 8, 64), graph.floats(3, 64)
    graph.run(graph.scale_inplace(weight, 3.0))
    assert_close(*graph.run(graph.mul_mat(weight, x)), inputs @ values.T * 3)


def test_a_norm_after_a_product(graph):
    (weight, values), (x, inputs) = graph.weight(TYPES.Q8_0, 37, 32), graph.floats(1000, 32)
    (gains, factors), y = graph.floats(37), inputs @ values.T
    (result,) = graph.run(graph.mul(graph.rms_norm(graph.mul_mat(weight, x), 0.5), gains))
    assert_close(result, y / np.sqrt((y * y).mean(-1, keepdims=True) + 0.5) * factors)
    assert graph.steps == {"product": 1, "norm": 1}


@pytest.mark.parametrize("term_rows", [1000, 1])
def test_a_residual_sum_joins_its_norm_unless_it_broadcasts(graph, term_rows):
    (weight, values), (x, inputs) = graph.weight(TYPES.Q8_0, 37, 32), graph.floats(1000, 32)
    (gains, factors), (term, added) = graph.floats(37), graph.floats(term_rows, 37)
    total, y = (
        graph.add(graph.scale(graph.mul_mat(weight, x), 2.0), term),
        2 * inputs @ values.T + added,
    )
    result, kept = graph.run(graph.mul(graph.rms_norm(total, 0.5), gains), total)
    assert_close(kept, y)
    assert_close(result, y / np.sqrt((y * y).mean(-1, keepdims=True) + 0.5) * factors)
    assert graph.steps == {"product": 1, "norm": 1, "delegated": 1 if term_rows > 1 else 2}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


GATES = {
    "swiglu_split": ((), lambda g, u: g * sigmoid(g) * u),
    "geglu_split": ((), lambda g, u: g * sigmoid(1.5957691 * (g + 0.044715 * g**3)) * u),
    "geglu_erf_split": ((), lambda g, u: g * (1 + np.vectorize(math.erf)(g / 2**0.5)) / 2 * u),
    "swiglu_oai": (
        (2.0, 0.5),
        lambda g, u: (g := g.clip(None, 0.5)) * sigmoid(2 * g) * (u.clip(-0.5, 0.5) + 1),
    ),
    "swiglu_clamp": (
        (0.5,),
        lambda g, u: (g := g.clip(None, 0.5)) * sigmoid(g) * u.clip(-0.5, 0.5),
    ),
    "reglu_split": ((), lambda g, u: g.clip(0) * u),
}


@pytest.mark.parametrize("name", GATES)
def test_a_layer_is_fused_unless_its_inside_is_wanted(graph, name):
    (gate, gates), (up, ups), (down, downs) = (graph.weight(TYPES.Q5_0, 32, 32) for _ in range(3))
    (x, inputs), (constants, activation) = graph.floats(3, 32), GATES[name]
    expected = activation(inputs @ gates.T, inputs @ ups.T)

    def layer():
        inside = getattr(graph, name)(graph.mul_mat(gate, x), graph.mul_mat(up, x), *constants)
        return graph.mul_mat(down, inside), inside

    assert_close(*graph.run(layer()[0]), expected @ downs.T)
    assert graph.steps["dense layer"] == (name != "reglu_split")
    assert_close(graph.run(*layer())[1], expected, 2e-3)
    assert graph.steps == {"shared products": 1, "delegated": 1, "product": 1}


def test_a_buffer_that_cannot_be_had_is_refused(graph):
    assert not call("backend_buft_alloc_buffer", graph.packed, 1 << 60)


def test_another_api_version_is_named():
    version = ctypes.c_int.from_address(call("backend_reg_by_name", b"CPU"))
    version.value -= 1
    try:
        with pytest.raises(RuntimeError, match=f"API version {version.value}. Build it again"):
            nibblas.llama_cpp.enable()
    finally:
        version.value += 1
    assert not call("backend_reg_by_name", b"nibblas")


def test_an_unknown_precision_is_named(monkeypatch):
    monkeypatch.setenv("NIBBLAS_PRECISION", "exact")
    with pytest.raises(RuntimeError, match="NIBBLAS_PRECISION must be fast or accurate"):
        nibblas.llama_cpp.enable()


def test_preloading_registers_it_and_spares_other_programs(binaries, tmp_path):
    (tmp_path / "main.c").write_text(
        "void *ggml_backend_dev_by_name(const char *);"
        'int main(void) { return !ggml_backend_dev_by_name("nibblas"); }'
    )
    build = "cc", "main.c", binaries / "libggml.so", f"-Wl,-rpath,{binaries}"
    subprocess.run(build, cwd=tmp_path, check=True)
    preload = {"LD_PRELOAD": str(Path(nibblas._core.__file__).parents[2] / "libggml-nibblas.so")}
    assert subprocess.run(tmp_path / "a.out").returncode == 1
    for program in tmp_path / "a.out", "true":
        done = subprocess.run(program, env=os.environ | preload, capture_output=True, check=True)
    assert not done.stderr
