"""Calls that are repeated, or refused again and again, leave nothing behind."""

import ctypes
import gc
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from samples import gaussian, random_routing, random_weight

import nibblas
from nibblas import layouts

FIXTURES = Path(__file__).parents[1] / "producers" / "fixtures"
CALLS = 1_000_000 if "NIBBLAS_STRESS" in os.environ else 12_000


class HeapFigures(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]


def heap_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapFigures
    mapped, in_use = 4, 7
    fields = mallinfo2().fields
    return fields[mapped] + fields[in_use]


def refused(error, function, *arguments):
    try:
        function(*arguments)
    except error:
        return
    pytest.fail(f"{function.__name__} was not refused")


def in_new_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()


def use_checkpoint(path):
    with nibblas.open_checkpoint(path) as checkpoint:
        name = "model.layers.0.mlp.down_proj"
        checkpoint.read(name).dequantize()
        return checkpoint.pack(name).shape


def every_call(folder):
    """Calls with their periods, in rounds, and the objects that they are given."""
    rng = np.random.default_rng(0)
    q = random_weight(rng, "uint4-g32", (64, 128))
    weight, bias, x = nibblas.pack(q), gaussian(rng, 64), gaussian(rng, (2, 128))
    gate_up = nibblas.pack(random_weight(rng, "mxfp4", (3, 64, 128)))
    down = nibblas.pack(random_weight(rng, "nvfp4", (3, 128, 32)))
    ids, shares = random_routing(rng, 2, 3, 2)
    out, stored = np.empty((2, 64), np.float32), nibblas.export_layer(q, "awq")
    floats, awq, output = str(FIXTURES / "float-llama"), str(FIXTURES / "awq"), str(folder / "out")
    calls = [
        (1, lambda: nibblas.matmul(x, weight, bias)),
        (1, lambda: nibblas.matmul(x, weight, precision="fast", out=out)),
        (2, lambda: refused(ValueError, nibblas.matmul, out, weight)),
        (4, lambda: nibblas.matmul_experts(x, gate_up, ids)),
        (4, lambda: nibblas.moe(x, gate_up, down, ids, shares)),
        (4, lambda: refused(ValueError, nibblas.moe, x, down, gate_up, ids, shares)),
        (4, lambda: nibblas.route(x, 2)),
        (4, lambda: nibblas.repeat_heads(x.reshape(2, 2, 64), 4)),
        (8, lambda: nibblas.quantize(x, "nvfp4").dequantize()),
        (8, lambda: refused(ValueError, nibblas.quantize, x, "no-format")),
        (8, lambda: nibblas.pack([q[:10], q[10:]]).shape),
        (8, lambda: nibblas.export_layer(q, "gptq-v2")),
        (8, lambda: nibblas.import_layer(*stored)),
        (8, lambda: layouts.restore(layouts.arrange(q.codes, "aiter-weight"), "aiter-weight")),
        (8, lambda: refused(OSError, nibblas.open_checkpoint, output + "-absent")),
        (50, lambda: in_new_thread(nibblas.matmul, x, weight)),
        (50, lambda: use_checkpoint(awq)),
        (500, lambda: nibblas.inspect_checkpoint(awq, against=floats)),
        (500, lambda: nibblas.quantize_checkpoint(floats, output, "mxfp4", force=True)),
        (
            500,
            lambda: nibblas.convert_checkpoint(awq, output, "gptq", loader="nibblas", force=True),
        ),
    ]
    given = [q, q.codes, q.scales, weight, bias, x, gate_up, down, ids, shares, out, stored]
    return calls, [*given, floats, awq, output]


def make_calls(calls, count):
    made = rounds = 0
    while made < count:
        due = [call for period, call in calls if rounds % period == 0]
        for call in due:
            call()
        made, rounds = made + len(due), rounds + 1
    gc.collect()


def test_nothing_grows(tmp_path):
    calls, given = every_call(tmp_path)

    def held():
        counts = [sys.getrefcount(one) for one in given]
        return counts, len(os.listdir("/proc/self/fd"))

    def sizes():
        return np.array([sys.getallocatedblocks(), sys.getrefcount(None), heap_bytes()])

    make_calls(calls, 4000)
    before, sizes_before = held(), sizes()
    make_calls(calls, CALLS)
    blocks, nones, heap = sizes() - sizes_before
    print(f"{CALLS} calls added {blocks} Python blocks and {heap} bytes of heap")
    assert held() == before
    # Caches settle at a size that varies a little.
    assert blocks < 300
    assert abs(nones) < 300
    assert heap < 1 << 19


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_amid_calls_makes_every_call(tmp_path):
    rng = np.random.default_rng(0)
    weight, x = nibblas.pack(random_weight(rng, "mxfp4", (512, 512))), gaussian(rng, (64, 512))
    calls, _ = every_call(tmp_path)
    expected, done = nibblas.matmul(x, weight), threading.Event()

    def multiply_until_done():
        while not done.is_set():
            nibblas.matmul(x, weight)

    thread = threading.Thread(target=multiply_until_done)
    thread.start()
    if (child := os.fork()) == 0:
        same = False
        try:
            signal.alarm(600)  # the fault in question is a hang
            make_calls(calls, 1)
            same = np.array_equal(nibblas.matmul(x, weight), expected)
        finally:
            os._exit(not same)
    done.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
