"""The modules compute the right thing, and behave as modules do."""

import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from layers import assert_near, exact_moe, expert_weights, linear, quantized, routing, values

import nibblas
from nibblas.nn import Experts, Linear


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


@pytest.mark.parametrize(
    ("target", "message"), [("meta", "cannot move"), (torch.double, "float64")]
)
def test_a_refused_move_changes_nothing(target, message):
    layer, x = linear()[0], torch.randn(3, 96)
    before = layer(x)
    with pytest.raises(ValueError, match=message):
        layer.to(target)
    assert torch.equal(layer(x), before)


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


@pytest.mark.parametrize("inference", [False, True])
def test_the_weight_can_be_looked_at(inference):
    layer = linear()[0]
    with torch.inference_mode(inference):
        weight = layer.weight.detach()
    assert (weight.shape, weight.dtype, weight.device.type) == ((70, 96), torch.float32, "cpu")
    assert repr(weight) == "<nibblas.nn.PackedTensor int4-g32 (70, 96)>"


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: torch.nn.functional.linear(torch.ones(96), layer.weight),
        lambda layer: layer.weight.T,
        lambda layer: layer.weight == 0,
        lambda layer: layer.weight[0],
        lambda layer: layer.weight.half(),
        lambda layer: layer.weight.data.zero_(),
        lambda layer: torch.empty(70, 96).copy_(layer.weight),
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "data", torch.ones(70, 96)),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(70, 96))),
    ],
)
def test_the_weight_cannot_be_computed_with_or_changed(use):
    with pytest.raises((RuntimeError, TypeError), match=r"has packed|is packed|new values"):
        use(linear()[0])


@pytest.mark.parametrize(
    "save",
    [
        pickle.dumps,
        lambda model: torch.save(model, io.BytesIO()),
        lambda model: torch.save(model.state_dict(), io.BytesIO()),
        lambda model: safetensors.torch.save(model.state_dict()),
    ],
)
@pytest.mark.parametrize("make", [lambda: linear()[0], lambda: Experts(*expert_weights())])
def test_saving_is_refused(save, make):
    with pytest.raises(TypeError, match="cannot be saved"):
        save(torch.nn.Sequential(make()))


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_without_its_weights_is_not_exported(strict):
    with pytest.raises((TypeError, RuntimeError), match="cannot be exported"):
        torch.export.export(linear()[0], (torch.randn(3, 96),), strict=strict)


def test_a_state_dict_carries_the_weight_within_the_process():
    source, target = (torch.nn.Sequential(linear(seed=seed)[0]) for seed in (1, 2))
    state = source.state_dict()
    assert list(state) == ["0.weight", "0.bias"]
    target.load_state_dict(state)
    for x in torch.randn(3, 96), torch.randn(3, 96, requires_grad=True):
        assert torch.equal(target(x), source(x))


def test_a_state_dict_that_does_not_fit_is_refused():
    layer, exact = linear()
    for state, message in [
        ({"bias": layer.bias}, 'Missing key.*"weight"'),
        (exact.state_dict(), "weight is packed, and cannot take a Tensor"),
        (linear(shape=(70, 64))[0].state_dict(), r"unlike .*\(70, 64\)"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
