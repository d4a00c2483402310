"""CUDA tensors: on a card, or on the host emulator through emulate.sh. Otherwise these skip."""

import os
import threading
import weakref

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
from nibblas import Quantized, _cuda, nn, ops

BOUNDS = {np.dtype(np.float16): 1e-3, BF16: 5e-3}
IS_EMULATED = "NIBBLAS_EMULATOR" in os.environ
HAS_CARD = not IS_EMULATED and _cuda.LIBRARY.exists() and torch.cuda.is_available()


class Card:
    def capture(self, work):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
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


def test_a_graph_needs_no_first_call_and_outlives_larger_ones(gpu, rng):
    q = random_weight(rng, "int4-g32", (64, 256), act_order=True)  # which needs scratch
    weight, values = nibblas.pack(q, device="cuda"), gaussian(rng, (200, 256), np.float16)
    many, x, out = up(values), up(0 * values[:2]), up(np.zeros((2, 64), np.float32))
    _cuda._thread.contexts.clear()  # as on the stream that torch.cuda.graph makes
    replay = gpu.capture(lambda: nibblas.matmul(x, weight, out=out))
    assert nibblas.matmul_scratch_size(weight, 200) > nibblas.matmul_scratch_size(weight, 2)
    # Were the first scratch released, this would take its place.
    nibblas.matmul(many, weight)
    gpu.capture(lambda: nibblas.matmul(many, weight))
    guard = up(np.zeros(nibblas.matmul_scratch_size(weight, 2), np.uint8))
    x.copy_(many[:2])
    replay()
    reference.product(values[:2], reference.decode(q)).check(down(out), 1e-3)
    assert not down(guard).any()


def assert_near(result, expected, bound=1e-2):
    error = np.linalg.norm(down(result.detach()) - expected.detach().float().numpy())
    assert error <= bound * expected.detach().float().norm().item()


@pytest.mark.parametrize("format", ["mxfp4", "int4-g32", "q4_k"])
def test_a_weight_moves_there_and_back(gpu, rng, format):
    q = random_weight(rng, format, (2, 37, 256), act_order="int" in format)
    there = nibblas.pack(q[:, 2:, 3:]).to("cuda")
    assert_same_bits(there.to("cpu").dequantize(), q.dequantize()[:, 2:, 3:])


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_a_graph_of_modules(gpu, rng, fuses, dtype):
    stored = [random_weight(rng, "int4-g32", (64, 64)) for _ in range(4)]
    biases, ids = gaussian(rng, (3, 64)), np.array([[3, 63]])
    layers = [nn.Linear(q.to("cuda"), up(bias)) for q, bias in zip(stored[1:], biases, strict=True)]
    embedding = nn.Embedding(
        nibblas.pack(stored[0], "cuda"), dtype=tensor(biases.astype(dtype)).dtype
    )
    both = nn.Projections(*layers[:2]) if fuses else lambda x: [layer(x) for layer in layers[:2]]
    names = "gate_bias", "up_bias", "down_bias"
    options = {name: layer.bias for name, layer in zip(names, layers, strict=True)}

    exact, tokens, results = [tensor(reference.decode(q)) for q in stored], up(ids), []
    x = exact[0][tensor(ids)]
    gates, ups = (x @ exact[i + 1].T + tensor(biases[i]) for i in range(2))
    expected = gates, ups, (gates * gates.sigmoid() * ups) @ exact[3].T + tensor(biases[2])

    def step():
        x = embedding(tokens)
        results[:] = *both(x), nn.functional.mlp(x, *(layer.weight for layer in layers), **options)

    # The emulator runs PyTorch's own operations at once, and so before a graph's work.
    gpu.capture(step)() if dtype is BF16 or not IS_EMULATED else step()
    for pair in zip(results, expected, strict=True):
        assert pair[0].dtype == embedding.weight.dtype
        assert_near(*pair)


def test_gradients(gpu, rng):
    shapes = (70, 64), (3, 64, 64), (3, 64, 32)
    stored = [random_weight(rng, "int4-g32", shape, act_order=True) for shape in shapes]
    x, grad = gaussian(rng, (4, 64), BF16), gaussian(rng, (4, 70), BF16)
    ids, weights = random_routing(rng, 4, 3, 2)

    def gradients(device, place):
        layer, experts = (nibblas.pack(stored[0], device), [q.to(device) for q in stored[1:]])
        inputs = place(x).requires_grad_(), place(weights).requires_grad_()
        y = nn.Linear(layer)(nn.Experts(*experts)(inputs[0], place(ids), inputs[1]))
        return torch.autograd.grad(y, inputs, place(grad))

    # The CPU's are checked against autograd on floats.
    for pair in zip(gradients("cuda", up), gradients("cpu", tensor), strict=True):
        assert_near(*pair, 2e-2)


def test_a_handle_lies_beside_its_weight_and_keeps_it(gpu, rng):
    weight = nibblas.pack(random_weight(rng, "mxfp4", (32, 64)), device="cuda")
    x, alive = up(gaussian(rng, (2, 64), BF16)), weakref.ref(weight)
    handle, expected = ops.handle(weight), down(nibblas.matmul(x, weight))
    assert handle.is_cuda
    alias = handle.detach()
    del weight, handle
    assert_same_bits(down(ops.matmul(x, alias)), expected)
    del alias
    assert alive() is None


@pytest.mark.skipif(not HAS_CARD, reason="the emulator cannot run the compiler's kernels")
@torch.no_grad()
def test_the_compiler_makes_one_graph(gpu, rng):
    layers = (nn.Linear(random_weight(rng, "int4-g32", (256, 256))) for _ in range(3))
    model = torch.nn.Sequential(*layers).to("cuda", torch.bfloat16)
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # it warms up, records and then replays
        x = up(gaussian(rng, (2, 256), BF16))
        with torch.profiler.profile() as profile:
            y = compiled(x)
        assert_same_bits(down(y), down(model(x)))
    assert "nibblas::matmul" not in {event.name for event in profile.events()}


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
