"""Threads, forks, settings and running out of memory."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import assert_same_bits, gaussian, random_weight

import nibblas

PRELUDE = """
import os, resource, signal, threading
import numpy as np
import nibblas

values = np.random.default_rng(0).standard_normal((1024, 1024), np.float32)

def work():
    weight = nibblas.pack(nibblas.quantize(values, "mxfp4"))
    return nibblas.matmul(values[:64], weight).tobytes()
"""


def run_python(script, before="", **environment):
    command = [sys.executable, "-c", before + PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_many_threads_share_a_weight_and_keep_their_own_errors(rng):
    weight = nibblas.pack(random_weight(rng, "uint4-g128", (256, 512)))
    inputs = [gaussian(rng, (rows, 512)) for rows in range(1, 50, 6)]

    def work(x):
        nibblas.set_threads(len(x) % 4)
        with pytest.raises(ValueError, match=str(400 + len(x))):
            nibblas.matmul(x[:, : 400 + len(x)], weight)
        return nibblas.matmul(x, weight)

    expected = [nibblas.matmul(x, weight) for x in inputs]
    with ThreadPoolExecutor(6) as pool:
        for y, wanted in zip(pool.map(work, inputs * 20), expected * 20, strict=True):
            assert_same_bits(y, wanted)


def test_python_runs_while_a_call_does(rng):
    weight, x = nibblas.pack(random_weight(rng, "mxfp4", (512, 512))), gaussian(rng, (256, 512))
    out, seen = np.empty((256, 512), np.float32), threading.Event()

    def multiply_until_seen():
        for _ in range(5000):
            if not seen.is_set():
                nibblas.matmul(x, weight, out=out)
        return seen.is_set()

    # With this interval, the main thread gets the GIL only if the worker gives it up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        with ThreadPoolExecutor(1) as pool:
            worker = pool.submit(multiply_until_seen)
            seen.set()
            assert worker.result()
    finally:
        sys.setswitchinterval(interval)


def test_settings_reach_threads_that_already_run():
    def settings():
        return nibblas.threads(), nibblas.isa()

    with ThreadPoolExecutor(1) as pool:
        default = pool.submit(settings).result()
        nibblas.set_threads(5)
        nibblas.set_isa("portable")
        with pytest.raises(ValueError, match="z80"):
            nibblas.set_isa("z80")
        assert pool.submit(settings).result() == settings() == (5, "portable")
        nibblas.set_threads(None)
        nibblas.set_isa(None)
        assert pool.submit(settings).result() == default


def test_a_weight_keeps_its_tier(isa, rng):
    weight, x = nibblas.pack(random_weight(rng, "mxfp4", (64, 96))), gaussian(rng, (3, 96))
    expected = nibblas.matmul(x, weight, precision="fast")
    for other in nibblas.available_isas():
        nibblas.set_isa(other)
        assert_same_bits(nibblas.matmul(x, weight, precision="fast"), expected)


def test_defaults_follow_the_environment_and_affinity():
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(nibblas.isa(), nibblas.threads())
    """
    assert run_python(script, NIBBLAS_ISA="portable") == "portable 1"


@pytest.mark.parametrize(
    "in_child",
    ["pass", "nibblas.set_threads(3)", "nibblas.set_isa(nibblas.isa())", "assert in_child(work)"],
)
def test_a_forked_child_keeps_working(in_child):
    script = f"""
        def in_child(job):
            if (child := os.fork()) == 0:
                signal.alarm(60)
                os._exit(job() != expected)
            return os.waitpid(child, 0)[1] == 0

        def job():
            {in_child}
            return work()

        nibblas.set_threads(2)
        expected = work()
        print(in_child(job), work() == expected)
    """
    assert run_python(script) == "True True"


def test_running_out_of_memory():
    script = """
        codes = np.zeros((1 << 15, 1 << 15), np.uint8)
        q = nibblas.Quantized("fp8-tensor", codes.shape, codes=codes, scales=1)
        expected = work()
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 28), resource.RLIM_INFINITY))
        for call in [lambda: nibblas.pack(q), q.dequantize]:
            try:
                call()
            except MemoryError:
                print("refused", end=" ")
        print(work() == expected)
    """
    assert run_python(script) == "refused refused True"


def test_importing_loads_neither_torch_nor_cuda():
    script = """
        import sys
        work()
        print("torch" in sys.modules, "cuda" in open("/proc/self/maps").read())
    """
    assert run_python(script) == "False False"
    with pytest.raises(AttributeError, match="linear"):
        _ = nibblas.linear


@pytest.mark.parametrize(("variable", "threads"), [("1", 1), ("1,4", 1), ("999", 0), ("", 0)])
def test_the_default_follows_omp_num_threads_within_affinity(variable, threads):
    script = """
        default = nibblas.threads()
        del os.environ["OMP_NUM_THREADS"]
        nibblas.set_threads(None)
        print(default, nibblas.threads())
    """
    default, allowed = map(int, run_python(script, OMP_NUM_THREADS=variable).split())
    assert default == (threads or allowed)


def test_only_a_large_call_wakes_more_threads_than_cpus():
    script = """
        nibblas.set_threads(1)
        weight = nibblas.pack(nibblas.quantize(values, "mxfp4"))
        nibblas.set_threads(8)
        for x in values[:1], values:
            before = len(os.listdir("/proc/self/task"))
            nibblas.matmul(x, weight)
            print(len(os.listdir("/proc/self/task")) - before)
    """
    one_cpu = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(script, one_cpu, OMP_NUM_THREADS="8").split() == ["0", "7"]


@pytest.mark.parametrize("first", ["torch", "nibblas"])
def test_one_thread_pool_with_torch(first):
    script = """
        allowed = min(nibblas.threads(), 2)
        work()
        import torch
        from concurrent.futures import ThreadPoolExecutor

        def tasks_after(job):
            job()
            return set(os.listdir("/proc/self/task"))

        torch.set_num_threads(allowed)
        pool = tasks_after(lambda: torch.ones(1 << 22).exp())
        assert tasks_after(work) == pool == tasks_after(lambda: torch.ones(1 << 22).exp())
        assert nibblas.threads() == allowed

        torch.set_num_threads(1)
        assert nibblas.threads() == ThreadPoolExecutor().submit(nibblas.threads).result() == 1
        nibblas.set_threads(3)
        assert nibblas.threads() == 3

        files = {line.split()[-1] for line in open("/proc/self/maps")}
        print(sum(any(f"/lib{name}" in file for name in ["gomp", "omp", "iomp"]) for file in files))
    """
    assert run_python(script, before=f"import {first}") == "1"
