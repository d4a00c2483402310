"""Whole models through llama.cpp. The reference is llama.cpp alone, on the same values in f32."""

import ctypes
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType as TYPES
from llama_support import (
    LLAMA,
    MODELS,
    PROMPT,
    context_of,
    converse,
    counting,
    decode,
    error,
    loaded,
    logits,
    write_adapter,
)

from bench.llama import files
from bench.llama.load import megabytes
from bench.llama.switch import back_end
from bench.models.llama_cpp import library

ACCURATE = 2e-3  # llama.cpp rounds its cache of keys and values to f16
FAST = 5e-2


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    @cache
    def written(name, expanded=False):
        return files.write(folder / f"{name}-{expanded}.gguf", *MODELS[name], expanded=expanded)

    return written


@pytest.fixture
def accurate(monkeypatch):
    monkeypatch.setenv("NIBBLAS_PRECISION", "accurate")


# For a prompt. The head is a product, and so is each block's attention output and each router.
STEPS = {
    "llama": {"shared products": 2, "product": 3, "dense layer": 2},
    "tied llama": {"shared products": 2, "product": 3, "dense layer": 2},
    "qwen3-moe": {"shared products": 2, "product": 5, "expert layer": 2},
    "gpt-oss": {"shared products": 2, "product": 5, "expert layer": 2},
    "gemma": {"shared products": 2, "product": 3, "dense layer": 2},
    "deepseek": {"shared products": 2, "product": 10, "dense layer": 2, "expert layer": 1},
}


@pytest.mark.parametrize("name", STEPS)
def test_every_product_reaches_nibblas_and_is_right(file, name, monkeypatch):
    exact, stock = logits(file(name, expanded=True)), logits(file(name))
    with back_end():
        fast = logits(file(name))
        with loaded(file(name)) as model, context_of(model) as context, counting() as steps:
            decode(context, PROMPT)
        monkeypatch.setenv("NIBBLAS_PRECISION", "accurate")
        assert error(logits(file(name)), exact) < ACCURATE
    assert error(fast, stock) < FAST
    assert error(fast, exact) < max(1.25 * error(stock, exact), ACCURATE)
    assert steps["norm"] >= 4
    del steps["delegated"], steps["norm"]
    assert steps == STEPS[name] | {"attention": 2, "lookup": 1}


def test_other_types_stay_with_llama_cpp(file):
    stock = logits(file("mixed"))
    with back_end(), counting() as steps:
        assert error(logits(file("mixed")), stock) < FAST
    assert steps["product"] > 0 == steps["dense layer"]


@pytest.mark.parametrize("mode", ["NONE", "MLOCK", "MMAP_MLOCK", "DIRECT_IO"])
def test_every_way_of_loading_gives_the_same_bits(file, mode):
    loading = {"load_mode": getattr(library(), f"LLAMA_LOAD_MODE_{mode}"), "check_tensors": True}
    with back_end(), counting() as steps:
        assert np.array_equal(logits(file("gemma"), loading=loading), logits(file("gemma")))
    assert steps["dense layer"] == 2 * 5


def test_mlock_locks_the_packed_weights(file):
    with back_end(), loaded(file("llama"), load_mode=library().LLAMA_LOAD_MODE_MLOCK):
        assert megabytes("VmLck") > 0.9 * file("llama").stat().st_size / 2**20


def buffer_sizes(path, kind, loading, **settings):
    """What llama.cpp logs of a model's buffers and a context's, in MiB."""
    llama, lines = library(), []
    record = llama.llama_log_callback(lambda level, text, state: lines.append(text.decode()))
    llama.llama_log_set(record, None)
    try:
        with loaded(path, **loading) as model, context_of(model, **settings):
            pass
    finally:
        llama.llama_log_set(llama._logger.llama_log_callback, None)
    return sum(map(float, re.findall(rf"{kind} buffer size = *(\S+) MiB", "".join(lines))))


def test_a_tied_embedding_is_held_once(tmp_path):
    model = replace(LLAMA, vocabulary=8192, tied=True)
    path = files.write(tmp_path / "tied.gguf", model, lambda name, block: "Q8_0")
    with back_end():
        held = buffer_sizes(path, "model", {"load_mode": library().LLAMA_LOAD_MODE_NONE})
    assert held == pytest.approx(path.stat().st_size / 2**20, rel=0.1)


@pytest.mark.parametrize("flash", [0, 1])
def test_measuring_a_model_counts_its_compute_buffer_once(file, flash):
    measuring = {"no_alloc": True, "load_mode": library().LLAMA_LOAD_MODE_NONE}
    settings = {"n_batch": 256, "flash_attn_type": flash}
    with back_end():
        measured = buffer_sizes(file("llama"), "compute", measuring, **settings)
        taken = buffer_sizes(file("llama"), "compute", {}, **settings)
    assert 0 < measured == pytest.approx(taken, rel=0.2)


@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0"])
def test_an_adapter_applies(file, kind, tmp_path, accurate):
    adapter = write_adapter(tmp_path / "adapter.gguf", LLAMA, kind)
    expected = logits(file("llama", expanded=True), adapter=adapter)
    with back_end():
        assert error(logits(file("llama"), adapter=adapter), expected) < FAST / 2
        assert error(logits(file("llama")), expected) > 4 * FAST


@pytest.mark.parametrize(
    ("settings", "attends"),
    [
        ({"sequences": 3}, True),
        ({"sequences": 4, "kv_unified": True}, True),
        ({"n_threads_batch": 3, "n_ubatch": 8}, True),
        ({"flash_attn_type": 0}, False),  # too few tokens to repay a copy of the cache
    ],
    ids=str,
)
def test_settings_of_a_context(file, settings, attends, accurate):
    expected = logits(file("llama", expanded=True), **settings)
    with back_end(), counting() as steps:
        result = logits(file("llama"), **settings)
    assert error(result, expected) < ACCURATE
    assert (steps["attention"] > 0) == attends


def test_flash_attention_stays_on_when_the_trial_graph_is_large_enough_to_claim(file):
    settings = {"n_seq_max": 8, "kv_unified": True}
    with back_end(), loaded(file("llama")) as model, context_of(model, **settings) as context:
        with counting() as steps:
            decode(context, PROMPT)
        assert steps["attention"] == 2


UNFUSED = {"flash_attn_type": 0}  # llama-cpp-python's default


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-oss", {"type_k": TYPES.Q8_0, "type_v": TYPES.Q8_0}),
        ("llama", {"type_k": TYPES.Q8_0}),
        ("gpt-oss", UNFUSED),
        ("gemma", UNFUSED),
        ("deepseek", UNFUSED),
        ("llama", UNFUSED | {"type_v": TYPES.F32, "n_seq_max": 2, "n_batch": 128}),
    ],
    ids=str,
)
def test_a_long_prompt_attends_through_a_copy_of_the_cache(file, name, settings, accurate):
    def run(path):
        with loaded(path) as model, context_of(model, **settings) as context:
            return decode(context, PROMPT * 3, sequences=settings.get("n_seq_max", 1))

    expected = run(file(name, expanded=True))
    with back_end(), counting() as steps:
        result = run(file(name))
    # For quantized keys, llama.cpp rounds the queries too.
    assert error(result, expected) < (FAST / 2 if "type_k" in settings else ACCURATE)
    assert steps["attention"] == 2


def test_a_callback_that_watches_every_node_undoes_the_fusion(file, accurate):
    watch = library().ggml_backend_sched_eval_callback(lambda tensor, asks, state: True)
    with back_end():
        fused = logits(file("gpt-oss"))
        with counting() as steps:
            assert error(logits(file("gpt-oss"), cb_eval=watch), fused) < ACCURATE
    assert steps["expert product"] > 0 == steps["expert layer"]


def test_a_callback_can_read_the_input_of_the_one_product_that_it_watches(file, accurate):
    class Tensor(ctypes.Structure):
        _fields_ = ("before", ctypes.c_char * 152), ("src", ctypes.c_void_p * 2)

    llama, inputs = library(), []
    name_of, get = (llama.llama_cpp._lib[f"ggml_{n}"] for n in ("get_name", "backend_tensor_get"))
    name_of.restype, get.argtypes = ctypes.c_char_p, [ctypes.c_size_t] * 4

    @llama.ggml_backend_sched_eval_callback
    def watch(tensor, asks, state):
        weight, x = Tensor.from_address(tensor).src
        if asks:
            return bool(weight) and name_of(ctypes.c_void_p(weight)) == b"blk.0.ffn_down.weight"
        inputs.append(np.empty(256, np.float32))
        get(x, inputs[-1].ctypes.data, 0, inputs[-1].nbytes)
        return True

    logits(file("llama", expanded=True), cb_eval=watch)
    with back_end():
        logits(file("llama"), cb_eval=watch)
    expected, result = np.split(np.array(inputs), 2)
    assert error(result, expected) < ACCURATE


def test_models_and_contexts_load_and_run_at_once(file):
    def run(model):
        with context_of(model) as context:
            return converse(context)

    with back_end(), loaded(file("llama")) as shared, ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(run, shared) for _ in range(2)]
        runs += [pool.submit(logits, file("qwen3-moe")) for _ in range(2)]
        results = [run.result() for run in runs]
        alone = [run(shared)] * 2 + [logits(file("qwen3-moe"))] * 2
    assert np.array_equal(results, alone)


class Heap(ctypes.Structure):  # glibc's mallinfo2
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("used", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def bytes_held():
    """On the heap, and in mappings that asked for huge pages."""
    gc.collect()
    measure = ctypes.CDLL(None).mallinfo2
    measure.restype = Heap
    heap, maps = measure(), Path("/proc/self/smaps").read_text().split("\nSize:")[1:]
    huge = [text for text in maps if re.search("VmFlags:.* hg", text)]
    return heap.mapped + heap.used + sum(int(text.split()[0]) << 10 for text in huge)


def test_repeated_loads_leak_nothing(file):
    """The allocator's caches blur single loads, but a leak would add to every one."""
    path, sizes = file("deepseek"), [-2, -1]
    with back_end():
        while sizes[-1] != sizes[-2]:
            assert len(sizes) < 100, np.diff(sizes)
            with loaded(path) as model, context_of(model) as context:
                decode(context, PROMPT[:4])
            sizes.append(bytes_held())
