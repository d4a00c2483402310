"""The modules compute the right thing, and behave as modules do."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from layers import assert_near, exact_moe, expert_weights, linear, quantized, routing, values

import nibblas
from nibblas.nn import Embedding, Experts, Linear, Projections


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8-block", "uint4-g128", "bf16"])
@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_linear(format, leading):
    layer, exact = linear(format)
    x = torch.randn(*leading, 96)
    assert (layer.in_features, layer.out_features) == (96, 70)
    torch.testing.assert_close(layer(x), exact(x.double()).float(), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "view",
    [lambda t: t.repeat_interleave(2, -1)[..., ::2], lambda t: torch._neg_view(-t)],
    ids=["with gaps", "negated"],
)
def test_a_tensor_whose_memory_is_not_its_values(view):
    (layer, exact), x = linear(), torch.randn(3, 96)
    assert_near(layer(view(x)), exact(x.double()))
    layer.bias.data = view(layer.bias.data)
    assert_near(layer(x), exact(x.double()))


def test_a_tensor_that_cannot_be_read_is_refused():
    layer, freed = linear()[0], torch.ones(2, 96)[1:]
    freed.untyped_storage().resize_(0)
    inputs = {"no memory": freed, "axes": torch.ones(()), "0 columns": torch.ones(2, 0)}
    inputs |= {"sparse": torch.ones(96).to_sparse(), "float64": torch.ones(96).double()}
    for message, x in inputs.items():
        with pytest.raises(ValueError, match=message):
            layer(x)


def test_precision_reaches_the_library():
    q, x = quantized("mxfp4", (70, 96)), torch.randn(3, 96)
    fast = nibblas.matmul(x, nibblas.pack(q), precision="fast")
    assert torch.equal(Linear(q, precision="fast")(x), fast)
    assert torch.equal(Linear(q, precision="fast")(x.requires_grad_()), fast)
    assert not torch.equal(Linear(q)(x), fast)


def test_a_list_is_fused_and_a_bias_may_be_a_read_only_array():
    parts = [quantized("mxfp4", (rows, 64), rows) for rows in (48, 16)]
    bias = np.arange(64).astype(ml_dtypes.bfloat16)
    bias.flags.writeable = False
    x = torch.randn(3, 64)
    expected = x.double() @ torch.cat([values(part) for part in parts]).T + torch.arange(64)
    assert_near(Linear(parts, bias)(x), expected, 1e-5)


def test_from_linear():
    original = torch.nn.Linear(256, 80, dtype=torch.bfloat16).eval()
    layer = Linear.from_linear(original, "int8-g32")
    x = torch.randn(3, 256)
    assert_near(layer(x), x.double() @ original.weight.double().T + original.bias, 1e-2)
    assert layer.bias is original.bias
    assert (layer.weight.dtype, layer.training) == (torch.bfloat16, False)
    with pytest.raises(ValueError, match=r"must be a float torch\.nn\.Linear"):
        Linear.from_linear(layer, "mxfp4")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "gelu", "weight_on_input": True},
        {"activation": "clamped_swiglu", "alpha": 1.2, "limit": 0.5, "beta": 0.3},
        {"interleaved": True, "gate_up_bias": torch.rand(5, 160), "down_bias": torch.rand(5, 96)},
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_experts(options, requires_grad):
    weights, x = expert_weights(), torch.randn(7, 96, requires_grad=requires_grad)
    y = Experts(*weights, **options)(x, *routing(7))
    assert_near(y, exact_moe(x, *weights, *routing(7), **options), 3e-4)


def test_bad_arguments_are_refused_when_the_module_is_made():
    q, (gate_up, down) = quantized("mxfp4", (70, 96)), expert_weights()
    for make, message in [
        (lambda: Linear(gate_up), r"shape \(5, 160, 96\), but must be \[N, K\]"),
        (lambda: Linear(torch.zeros(4, 4)), "Tensor"),
        (lambda: Linear(q, torch.zeros(69)), r"bias has shape \(69,\)"),
        (lambda: Linear(q, precision="exact"), "'exact'"),
        (lambda: Linear(q, dtype=torch.int8), "torch.int8"),
        (lambda: Experts(q, down), r"gate_up has shape \(70, 96\)"),
        (lambda: Experts(gate_up, down[:, :, :64]), "160 rows; expected 128"),
        (lambda: Experts(gate_up, down, activation="tanh"), "tanh"),
        (lambda: Experts(gate_up, down, expert_map=[0, 9]), "9"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_repr_names_the_sizes_and_the_format():
    assert repr(linear()[0]) == (
        "Linear(in_features=96, out_features=70, bias=True, format=int4-g32, precision=accurate)"
    )
    assert "num_experts=5, hidden_size=96, intermediate_size=80" in repr(Experts(*expert_weights()))


def test_casting_changes_the_bias_and_the_nominal_dtype_alone():
    layer, exact = linear()
    packed, x = layer.weight.packed, torch.randn(3, 96, dtype=torch.bfloat16)
    torch.nn.Sequential(layer).to("cpu", torch.bfloat16).share_memory()
    assert layer.weight.dtype == layer.bias.dtype == layer(x).dtype == torch.bfloat16
    assert layer.weight.packed is packed
    assert_near(layer(x), exact(x.double()), 1e-2)


def test_autocast():
    layer, experts, x = linear()[0], Experts(*expert_weights()), torch.randn(3, 96)
    with torch.autocast("cpu", torch.bfloat16):
        results = layer(x), experts(x, *routing(3))
    x = x.bfloat16()
    torch.testing.assert_close(results, (layer(x), experts(x, *routing(3))), atol=0, rtol=0)


def test_a_deep_copy_shares_the_packed_weight_and_outlives_the_original():
    layer, x = linear()[0], torch.randn(3, 96, requires_grad=True)
    twin, before = copy.deepcopy(layer), layer(x).detach()
    assert twin.weight.packed is layer.weight.packed
    layer.bias.zero_()
    del layer
    assert torch.equal(twin(x), before)


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_without_its_weights_is_not_exported(strict):
    with pytest.raises((TypeError, RuntimeError), match="cannot be exported"):
        torch.export.export(linear()[0], (torch.randn(3, 96),), strict=strict)


@pytest.mark.parametrize("formats", [["nvfp4"] * 3, ["q4_k", "q4_k", "q6_k"]], ids=str)
def test_projections(formats, monkeypatch):
    pairs = [linear(format, (n, 96), n) for format, n in zip(formats, (70, 9, 33), strict=True)]
    layers, exact = zip(*pairs, strict=True)
    layers[1].bias = exact[1].bias = None
    fused, x = Projections(*layers), torch.randn(2, 3, 96, requires_grad=True)
    products, matmul = [], nibblas._core.matmul
    monkeypatch.setattr(nibblas._core, "matmul", lambda *a: products.append(matmul(*a)))

    def check(module, count):
        products.clear()
        results, expected = module(x), [layer(x.double()) for layer in exact]
        assert len(products) == count
        gradients = [
            torch.autograd.grad(torch.cat(list(y), -1).square().sum(), x)[0]
            for y in (results, expected)
        ]
        for pair in [*zip(results, expected, strict=True), gradients]:
            assert_near(*pair, 3e-4)

    for module in fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused)):
        check(module, len(set(formats)))
    fused.load_state_dict(fused.state_dict())
    check(torch.compile(fused, fullgraph=True, backend="aot_eager"), len(set(formats)))
    assert sum(layer.weight.nbytes for layer in fused) < 4 * layers[0].weight.packed.nbytes / 2

    layers[0].register_forward_hook(lambda *_: None)
    check(fused, 3)
    for layer in layers[0], exact[0]:
        layer.weight.data *= 2
    check(fused, 2)


@pytest.mark.parametrize("layout", ["apart", "fused", "swapped", "one", "floats"])
def test_a_gated_mlp(layout, monkeypatch):
    shapes = (80, 96), (80, 96), (96, 80)
    layers, exact = zip(*(linear("q5_0", s, i) for i, s in enumerate(shapes)), strict=True)
    gate, up, down = layers
    gate.bias = exact[0].bias = None
    if layout in ("fused", "swapped"):
        Projections(*(gate, up)[:: 1 if layout == "fused" else -1])
    if layout == "one":
        up = Linear(gate.weight.unpack() + up.weight.unpack(), torch.cat([0 * up.bias, up.bias]))
    if layout == "floats":
        down.requires_grad_()

    def mlp(x):
        weights = None if layout == "one" else gate.weight, up.weight, down.weight
        biases = {"up_bias": up.bias, "down_bias": down.bias}
        return nibblas.nn.functional.mlp(x, *weights, "clamped_swiglu", limit=0.5, **biases)

    x, calls, whole = torch.randn(96, 3).T, [], nibblas._core.mlp
    monkeypatch.setattr(nibblas._core, "mlp", lambda *a: calls.append(whole(*a)))
    gates, ups = exact[0](x.double()).clamp(max=0.5), exact[1](x.double()).clamp(-0.5, 0.5)
    expected = exact[2](gates * (1.702 * gates).sigmoid() * (ups + 1))
    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    for y in mlp(x), compiled(x.contiguous()), mlp(x.requires_grad_()):
        assert_near(y, expected, 3e-4)
    assert len(calls) == (0 if layout in ("swapped", "floats") else 2)


def test_projections_from_a_packed_weight():
    parts, x = [quantized("mxfp4", (rows, 64), rows) for rows in (48, 16)], torch.randn(3, 64)
    weight = nibblas.pack(parts)
    fused = Projections.from_packed(weight, [None, torch.ones(16)])
    assert all(layer.weight.packed is weight for layer in fused)
    for y, part, bias in zip(fused(x), parts, (0, 1), strict=True):
        assert_near(y, x.double() @ values(part).T + bias)
    with pytest.raises(ValueError, match=r"\[64, 96\] inputs"):
        Projections(fused[0], linear()[0])


@pytest.mark.parametrize("prepare", [lambda q: q, nibblas.pack], ids=["plain", "packed"])
def test_embedding(prepare):
    q, ids = quantized("q4_k", (70, 256)), torch.tensor([[69, 0, 3], [3, 33, 1]])
    embedding = Embedding(prepare(q), dtype=torch.bfloat16)
    expected = values(q)[ids].float().bfloat16()
    compiled = torch.compile(embedding, fullgraph=True, backend="aot_eager")
    for rows in embedding(ids), embedding(ids.int()), embedding.weight[ids], compiled(ids):
        assert torch.equal(rows, expected)
    for bad in -1, 70, 1 << 32:
        with pytest.raises((IndexError, ValueError)):
            embedding(torch.tensor([bad]))

    head = Linear(embedding.weight)
    assert head.weight is embedding.weight
    assert isinstance(head.weight.packed, nibblas.Weight)
    assert torch.equal(embedding(ids), expected)
