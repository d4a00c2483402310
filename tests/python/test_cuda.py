"""CUDA tensors: on a card, or on the host emulator through emulate.sh. Otherwise these skip."""

import os
import threading

import numpy as np
import pytest
import reference
import torch
from reference import BF16
from safetensors.numpy import save_file
from samples import (
    arrays_of,
    assert_same_bits,
    gaussian,
    random_routing,
    random_weight,
)
from tensors import assert_holds, tensor

import nibblas
from nibblas import Quantized, _cuda

BOUNDS = {np.dtype(np.float16): 1e-3, BF16: 5e-3}
IS_EMULATED = "NIBBLAS_EMULATOR" in os.environ
HAS_CARD = not IS_EMULATED and _cuda.LIBRARY.exists() and torch.cuda.is_available()


class Card:
    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            work()
        return graph.replay


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(_cuda, "_thread", _cuda._Thread())
    if IS_EMULATED:
        from emulated_gpu import EmulatedGpu

        with EmulatedGpu(monkeypatch) as emulated:
            yield emulated
    elif HAS_CARD:
        with torch.cuda.stream(torch.cuda.Stream()):
            yield Card()
    else:
        pytest.skip("no GPU")


def up(array):
    return tensor(array).to("cuda")


def down(result):
    assert result.is_cuda
    return result.float().cpu().numpy()


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "uint4-g32", "fp8-block"])
def test_matmul(gpu, rng, format, dtype):
    q = random_weight(rng, format, (90, 128), act_order="int" in format)
    whole, bias = gaussian(rng, (3, 2, 242), dtype), gaussian(rng, (87,))
    weight = nibblas.pack(q[3:, 7:], device="cuda")
    assert (weight.device, weight.isa) == (str(up(bias).device), "cuda")
    for cut in [np.s_[0, 0, :121], np.s_[..., 1:122], np.s_[::2, :, ::2]]:
        y = nibblas.matmul(up(whole)[cut], weight, up(bias), out_dtype=torch.float32)
        assert y.shape == (*whole[cut].shape[:-1], 87)
        expected = reference.product(whole[cut].reshape(-1, 121), reference.decode(q)[3:, 7:], bias)
        expected.check(down(y).reshape(-1, 87), BOUNDS[dtype])


def test_out_and_empty_batches(gpu, rng):
    weight = nibblas.pack(random_weight(rng, "mxfp4", (64, 64)), device="cuda")
    x = up(gaussian(rng, (3, 64), BF16))
    expected = nibblas.matmul(x, weight)
    assert expected.dtype == x.dtype
    for cut in [np.s_[:, 5:69], np.s_[:, ::2]]:
        out = up(np.zeros((3, 128), BF16))[cut]
        assert nibblas.matmul(x, weight, out=out) is out
        assert_same_bits(down(out), down(expected))
    assert nibblas.matmul(x[:0], weight).shape == (0, 64)


def test_experts(gpu, rng):
    stacks = [random_weight(rng, "mxfp4", (3, 64, columns)) for columns in (64, 32)]
    gate_up, second = (nibblas.pack(q, device="cuda") for q in stacks)
    decoded = [reference.decode(q) for q in stacks]
    x, (ids, weights) = gaussian(rng, (4, 64), np.float16), random_routing(rng, 4, 4, 2)
    bias, expert_map = gaussian(rng, (3, 64)), np.array([2, -1, 0, 1])
    swiglu = {"activation": "clamped_swiglu", "limit": 0.5}
    options = {"down_bias": up(bias), "expert_map": up(expert_map), "out_dtype": np.float32}
    y = nibblas.moe(up(x), gate_up, second, up(ids), up(weights), **swiglu, **options)
    expected = reference.moe(x, *decoded, expert_map[ids], weights, down_bias=bias, **swiglu)
    expected.check(down(y), 3e-3)

    y = nibblas.matmul_experts(up(x), gate_up, up(ids))
    reference.expert_product(x, decoded[0], ids).check(down(y), 2e-3)


def test_route_and_repeat_heads(gpu, rng):
    logits, bias = gaussian(rng, (2, 3, 16)), gaussian(rng, (16,))
    ids, weights = nibblas.route(up(logits), 4, correction_bias=up(bias))
    expected = nibblas.route(logits, 4, correction_bias=bias)
    assert_holds(ids.cpu(), expected[0])
    np.testing.assert_allclose(down(weights), expected[1], rtol=1e-5)
    assert_same_bits(down(nibblas.repeat_heads(up(logits), 6)), np.tile(logits, (1, 2, 1)))


@pytest.mark.parametrize(
    ("format", "options"), [("nvfp4", {"global_scale": 0.01}), ("uint4-g32", {}), ("q4_k", {})]
)
def test_quantized_weights(gpu, rng, format, options):
    values = gaussian(rng, (2, 16, 64), BF16)
    q, expected = (nibblas.quantize(w, format, **options) for w in (up(values), values))
    assert (q.device, q.nbytes) == (str(q.codes.device), expected.nbytes)
    for name, array in arrays_of(expected).items():
        assert_holds(getattr(q.to("cpu"), name), array)
    rebuilt = Quantized(format, q.shape, **arrays_of(q) | options)
    assert_same_bits(down(rebuilt[1, 3:, 5:].dequantize()), expected[1, 3:, 5:].dequantize())
    assert (nibblas.pack(q).device, nibblas.pack(q, device="cpu").device) == (q.device, "cpu")


def test_layouts(gpu, rng):
    layouts, values = nibblas.layouts, gaussian(rng, (32, 128), BF16)
    options = {"a16w4_shuffle": True, "shuffle_weight": True}
    codes, scales = layouts.aiter_quantize(up(values), **options)
    assert_holds(codes.cpu(), layouts.aiter_quantize(values, **options)[0])
    plain = layouts.restore(scales, "a16w4-scales", (32, 4))
    assert_holds(plain.cpu(), nibblas.quantize(values, "mxfp4").scales)

    q = random_weight(rng, "uint4-g32", (64, 128), act_order=True)
    marlin = layouts.to_marlin(q.to("cuda"))
    assert_same_bits(down(layouts.from_marlin(marlin).weight.dequantize()), q.dequantize())
    words = layouts.restore(marlin.codes, "marlin-4bit", perm=marlin.perm)
    assert words.is_cuda
    assert_holds(words.cpu(), nibblas.export_layer(q, "gptq-v2").tensors["qweight"])


@pytest.mark.parametrize("format", [None, "nvfp4", "q4_k"])
def test_packing_a_checkpoint(gpu, rng, tmp_path, format):
    layers = {name: gaussian(rng, (64, 96), np.float16) for name in "ab"}
    save_file({f"{name}.weight": w for name, w in layers.items()}, tmp_path / "model.safetensors")
    checkpoint, x = nibblas.open_checkpoint(tmp_path), gaussian(rng, (2, 50), np.float16)
    cuts = {"rows": [slice(5, 90), slice(8)], "columns": slice(14, 64), "axes": "transposed"}
    weight = checkpoint.pack(["a", "b"], format=format, device="cuda", **cuts)
    shards = [
        nibblas.quantize(w.T, format or "f16", rounding="search")[rows, 14:].dequantize()
        for w, rows in zip(layers.values(), cuts["rows"], strict=True)
    ]
    y = nibblas.matmul(up(x), weight, out_dtype=np.float32)
    reference.product(x, np.concatenate(shards)).check(down(y), 1e-3)


def test_what_only_the_cpu_quantizes(gpu):
    weights, ones = up(np.ones((2, 32), np.float32)), up(np.ones((32, 32), np.float32))
    for format, given in [
        ("int4-g32", {"importance": ones[0]}),
        ("int4-g32", {"hessian": ones}),
    ]:
        with pytest.raises(ValueError, match=r"quantize (it )?on the CPU"):
            nibblas.quantize(weights, format, **given)


def test_mixed_devices_are_refused(gpu, rng):
    q = random_weight(rng, "mxfp4", (2, 32, 32))
    there = q.to("cuda")
    on_cpu, on_gpu, stack = nibblas.pack(q[0]), nibblas.pack(there[0]), nibblas.pack(there)
    x, bias, ids = np.ones((2, 32), BF16), np.ones(32, BF16), np.zeros((2, 1), np.int32)
    layer = {"x": up(x), "gate_up": stack, "down": stack, "activation": "relu2"}
    layer |= {"ids": up(ids), "weights": up(ids).float()}
    nibblas.moe(**layer)
    for call in [
        lambda: nibblas.matmul(up(x), on_cpu),
        lambda: nibblas.matmul(x, on_cpu, up(bias)),
        lambda: nibblas.matmul(x, on_cpu, out=up(x)),
        lambda: nibblas.matmul(x, on_gpu),
        lambda: nibblas.matmul(tensor(x), on_gpu),
        lambda: nibblas.matmul(up(x), on_gpu, bias),
        lambda: nibblas.matmul(up(x), on_gpu, out=x),
        lambda: nibblas.matmul_experts(up(x), stack, ids),
        lambda: nibblas.moe(**layer | {"weights": ids.astype(BF16)}),
        lambda: nibblas.moe(**layer | {"down": nibblas.pack(q)}),
        lambda: nibblas.moe(**layer, expert_map=[0, 1]),
        lambda: nibblas.route(up(x), 2, correction_bias=bias),
        lambda: nibblas.repeat_heads(up(x), 2, out=x),
        lambda: Quantized("mxfp4", q.shape, codes=there.codes, scales=q.scales),
        lambda: Quantized("mxfp4", q.shape, codes=q.codes, scales=there.scales),
        lambda: q[0, :2].dequantize(out=up(x)),
    ]:
        with pytest.raises(ValueError, match=r"on cpu, but .* on cuda|on cuda:\d, but .* on cpu"):
            call()
    with pytest.raises(ValueError, match="f32"):
        nibblas.matmul(up(x).float(), on_gpu)


def test_a_graph_outlives_larger_calls(gpu, rng):
    q = random_weight(rng, "int4-g32", (64, 256), act_order=True)  # which needs scratch
    weight, values = nibblas.pack(q, device="cuda"), gaussian(rng, (200, 256), np.float16)
    many, x, out = up(values), up(0 * values[:2]), up(np.zeros((2, 64), np.float32))
    with pytest.raises(RuntimeError, match="first make the largest call"):
        gpu.capture(lambda: nibblas.matmul(x, weight, out=out))
    nibblas.matmul(x, weight, out=out)
    replay = gpu.capture(lambda: nibblas.matmul(x, weight, out=out))
    assert nibblas.matmul_scratch_size(weight, 200) > nibblas.matmul_scratch_size(weight, 2)
    # Were the first scratch released, this would take its place.
    nibblas.matmul(many, weight)
    guard = up(np.zeros(nibblas.matmul_scratch_size(weight, 2), np.uint8))
    x.copy_(many[:2])
    replay()
    reference.product(values[:2], reference.decode(q)).check(down(out), 1e-3)
    assert not down(guard).any()


@pytest.mark.skipif(not IS_EMULATED, reason="it names a stream that does not exist")
def test_each_stream_has_its_own_context(gpu, rng, monkeypatch):
    x, only_stream, asked = up(gaussian(rng, (2, 32))), gpu.stream, []
    create = nibblas._core.cuda_context

    def create_on_the_only_stream(library, device, stream):
        asked.append(stream)
        return create(library, device, only_stream)

    monkeypatch.setattr(nibblas._core, "cuda_context", create_on_the_only_stream)
    for gpu.stream in 5, 6, 5:
        nibblas.quantize(x, "mxfp4")
    assert asked == [5, 6]


@pytest.mark.skipif(not HAS_CARD, reason="the emulator has one stream")
def test_threads_on_their_own_streams(gpu, rng):
    weight = nibblas.pack(random_weight(rng, "mxfp4", (256, 8192)), device="cuda")
    inputs, results = [up(gaussian(rng, (4, 8192), BF16)) for _ in range(4)], {}
    expected = [down(nibblas.matmul(x, weight)) for x in inputs]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            results[index] = down(
                torch.stack([nibblas.matmul(inputs[index], weight) for _ in range(99)])
            )

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert all((results[index] == expected[index]).all() for index in range(4))


def test_a_build_without_cuda_says_so(monkeypatch, tmp_path, rng):
    q = random_weight(rng, "mxfp4", (8, 32))
    monkeypatch.setattr(_cuda, "LIBRARY", tmp_path / "libnibblas_cuda.so")
    with pytest.raises(RuntimeError, match="built without CUDA"):
        nibblas.pack(q, device="cuda")
    for device in "mps", "gpu", 1.5:
        with pytest.raises(ValueError, match=f"device is {device!r}"):
            nibblas.pack(q, device=device)


@pytest.mark.skipif(not _cuda.LIBRARY.exists(), reason="built without CUDA")
def test_the_library_loads_and_refuses_a_missing_device():
    with pytest.raises(RuntimeError, match="CUDA device 99 is not available"):
        nibblas._core.cuda_context(_cuda.LIBRARY, 99, 0)
