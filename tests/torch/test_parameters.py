"""A packed weight is a parameter like any other: it is counted, read, written, saved and loaded."""

import copy
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from layers import assert_near, expert_weights, linear, quantized, routing, values
from torch.nn import Parameter, functional

import nibblas
from nibblas.nn import Embedding, Experts, Linear, PackedTensor


def test_it_is_counted():
    layer = linear(shape=(512, 1024))[0]
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    assert sum(p.numel() for p in layer.parameters() if not p.requires_grad) == 512 * 1025
    assert 512 * 1024 * 4.5 / 8 < layer.weight.nbytes < 512 * 1024 * 4.8 / 8
    assert repr(layer.weight) == "<nibblas.nn.PackedTensor int4-g32 (512, 1024)>"


@pytest.mark.parametrize("inference", [False, True])
def test_it_is_read_as_floats(inference):
    weight, exact = (layer.weight for layer in linear())
    exact, x = exact.detach().float(), torch.randn(4, 96)
    for use in [
        lambda w: w + 1,
        lambda w: w.T[5:9, ::3] * 2,
        lambda w: w.data[68] + w.detach()[2],
        lambda w: w.half().float().norm(dim=1),
        lambda w: w.double(),
        lambda w: torch.cat([*w.chunk(2)[::-1], w[:0]]),
        lambda w: torch.empty(70, 96).copy_(w),
        lambda w: torch.tensor(w[3].tolist()) + torch.from_numpy(w.numpy()),
        lambda w: functional.linear(x, w, x[0, :70]) + x @ w.T + (w @ x.T).T,
        lambda w: x[:, :70] @ w,
    ]:
        with torch.inference_mode(inference):
            torch.testing.assert_close(use(weight), use(exact), atol=1e-3, rtol=0)
    assert isinstance(weight, PackedTensor)


def test_other_modules_multiply_by_it_packed():
    q, x = quantized("mxfp4", (70, 96)), torch.randn(3, 96)
    layer = torch.nn.Linear(96, 70, bias=False)
    layer.weight = PackedTensor(nibblas.pack(q), precision="fast")
    expected = nibblas.matmul(x, nibblas.pack(q), precision="fast")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for y in layer(x), x @ layer.weight.T, compiled(x):
        assert torch.equal(y, expected)


def add(layer):
    layer.weight.data += Parameter(torch.full((70, 96), 1e-3))


def assign(layer):
    layer.weight.data = torch.cat([layer.weight.data, torch.ones(2, 96)])[2:]


@pytest.mark.parametrize(
    "write",
    [
        add,
        assign,
        lambda layer: layer.weight.data.copy_(layer.weight.data * 1.001),
        lambda layer: layer.weight.data.T[3].zero_(),
        lambda layer: layer.weight.data.__setitem__(slice(2, 4), 1),
        lambda layer: torch.neg(torch.ones(70, 96), out=layer.weight.data),
        lambda layer: torch.nn.init.constant_(layer.weight, 2),
        lambda layer: layer.load_state_dict({"weight": torch.ones(70, 96)}, strict=False),
    ],
)
def test_a_write_is_kept_exactly(write):
    (layer, exact), x = linear(), torch.randn(3, 96)
    weight, twin, exact = layer.weight, copy.deepcopy(layer), exact.float()
    row, before = weight[3], twin(x)
    for target in layer, exact:
        write(target)
    assert layer.weight is weight
    assert (type(weight), weight.requires_grad) == (Parameter, False)
    assert torch.equal(weight, exact.weight)
    assert write is assign or torch.equal(row, weight[3])
    assert torch.equal(layer(x), exact(x))
    assert torch.equal(twin(x), before)


def test_what_leaves_it_packed():
    layer, exact = linear()
    packed = layer.weight.packed
    layer.load_state_dict(exact.state_dict())
    layer.weight.data = layer.weight.data.to(torch.float16)
    layer.weight.clone().zero_()
    layer.requires_grad_(False)
    assert (layer.weight.packed, layer.weight.dtype) == (packed, torch.float16)


def test_it_trains_as_floats():
    (layer, exact), x = linear(), torch.randn(3, 96)
    optimizer = torch.optim.SGD([*layer.parameters(), *exact.parameters()], lr=0.01)
    layer.requires_grad_()
    (layer(x).square().sum() + exact(x.double()).square().sum()).backward()
    optimizer.step()
    assert_near(layer.weight, exact.weight, 1e-6)


def test_it_is_replaced():
    layer, x = linear()[0], torch.randn(3, 96)
    layer.weight = q = quantized("q6_k", (70, 96))
    assert_near(layer(x), x.double() @ values(q).T + layer.bias)
    with pytest.raises(ValueError, match=r"\(70, 96\), unlike .*\(70, 64\)"):
        layer.weight = q[:, :64]


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_peft_trains_and_merges(use_dora, safe_merge):
    peft = pytest.importorskip("peft")
    x, results = torch.randn(3, 96), []
    for layer in linear():
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["0"], use_dora=use_dora)
        model = peft.get_peft_model(torch.nn.Sequential(layer.float()), config)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        model(x).square().sum().backward()
        optimizer.step()
        results += [model(x), isinstance(layer.weight, PackedTensor)]
        results += [model.merge_and_unload(safe_merge=safe_merge)(x)]
    assert results[1]
    for y in results[0], results[2]:
        assert_near(y, results[3].double())


class Model(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        parts = [quantized("nvfp4", (rows, 96), seed + rows) for rows in (90, 6)]
        self.embedding = Embedding(quantized("q5_k", (9, 256), seed)[:, 100:196])
        self.fused = Linear(parts, torch.full([96], float(seed)))
        self.experts = Experts(*expert_weights(["mxfp4", "uint4-g32"][seed], act_order=seed == 1))

    def forward(self):
        return self.experts(self.fused(self.embedding(torch.arange(9))), *routing(9))


def through_torch(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(
    "carry",
    [
        lambda model: model.state_dict(),
        lambda model: model.state_dict(keep_vars=True),
        lambda model: copy.deepcopy(model.state_dict()),
        lambda model: through_torch(model.state_dict(), weights_only=True),
        lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_carries_it_exactly(carry, assign):
    source, target = Model(1), Model(0)
    target.fused.weight.zero_()
    if assign:
        target.to("meta").experts.expert_map = None
    target.load_state_dict(carry(source), assign=assign)
    assert target.experts.down.format == "uint4-g32"
    assert torch.equal(target(), source())


def test_a_state_dict_holds_plain_arrays_and_reads_them_when_asked(monkeypatch):
    q, reads, read = quantized("nvfp4", (70, 96)), [], nibblas._core.weight_read
    monkeypatch.setattr(nibblas._core, "weight_read", lambda *a: reads.append(read(*a)))
    state = Linear(q).state_dict()
    assert (state["weight.codes"].shape, reads) == ((70, 48), [])
    assert list(state) == ["weight.format", "weight.codes", "weight.scales", "weight.global_scale"]
    for name in "codes", "scales", "global_scale":
        np.testing.assert_array_equal(state[f"weight.{name}"], getattr(q, name), strict=True)
    assert len(reads) == 1


def test_a_state_dict_that_does_not_fit_is_refused():
    layer, good = linear()[0], linear()[0].state_dict()
    for state, message in [
        ({"bias": layer.bias}, 'Missing key.*"weight"'),
        (linear(shape=(70, 64))[0].state_dict(), r"unlike .*\(70, 64\)"),
        (good | {"weight.format": torch.ones(3)}, "not one that nibblas wrote"),
        (good | {"weight.scales": torch.ones(70, 2)}, r"scales has shape \(70, 2\)"),
        (good | {"weight.zeros": torch.ones(70, 3)}, 'Unexpected key.*"weight.zeros"'),
        ({"weight.format": good["weight.format"]}, "needs weight.codes and weight.scales"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
    with pytest.raises(TypeError, match="no memory in floats"):
        safetensors.torch.save({"weight": layer.weight})


@pytest.mark.parametrize(
    "carry",
    [lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_torch(m, weights_only=False)],
)
def test_a_model_is_pickled(carry):
    model = Model(1)
    model.head = Linear(model.embedding.weight)
    loaded = carry(model)
    assert loaded.head.weight is loaded.embedding.weight
    assert loaded.fused.weight.packed is not model.fused.weight.packed
    assert torch.equal(loaded(), model())
