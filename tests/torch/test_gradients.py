"""A gradient is right, or asking for it is an error."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layers import assert_near, expert_weights, linear, quantized, routing, values
from samples import KINDS
from torch.autograd import forward_ad

import nibblas
from nibblas import ops
from nibblas.nn import Experts, Linear


@pytest.mark.parametrize("format", KINDS)
def test_input_and_bias_gradients(format):
    layer, exact = linear(format, (70, 300))
    x, grad = torch.randn(2, 3, 300, requires_grad=True), torch.randn(2, 3, 70)
    layer.bias.requires_grad_()
    actual = torch.autograd.grad(layer(x), (x, layer.bias), grad)
    expected = torch.autograd.grad(exact(x.double()), (x, exact.bias), grad.double())
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize(
    ("precision", "dtype", "bound"),
    [
        ("accurate", torch.half, 4e-4),
        ("accurate", torch.bfloat16, 4e-3),
        ("fast", torch.float, 0.015),
    ],
)
def test_gradients_of_parts_with_their_own_act_order_and_of_many_blocks(precision, dtype, bound):
    parts = [quantized("uint4-g32", (n, 96), n, act_order=True) for n in (70, 133)]
    shards, joined = [q[:, 5:] for q in parts], torch.cat([values(q)[:, 5:] for q in parts])
    wide = torch.randn(300, 1021).bfloat16().repeat(1, 64)
    for weight, exact in (shards, joined), (nibblas.quantize(wide, "bf16"), wide):
        x = torch.zeros(2, exact.shape[1], dtype=dtype, requires_grad=True)
        grad = torch.randn(2, len(exact), dtype=dtype)
        Linear(weight, precision=precision)(x).backward(grad)
        assert_near(x.grad, grad.float() @ exact.float(), bound)


def test_gradients_under_autocast_and_of_the_bias_alone():
    layer, exact = linear()
    x = torch.randn(3, 96, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        layer(x).sum().backward()
    assert_near(x.grad, exact.weight.sum(0).expand(3, -1), 4e-3)
    layer.bias.requires_grad_()
    layer(x.detach()).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full([70], 3.0))


def test_a_pending_backward_pass_keeps_the_weight():
    with torch.inference_mode():
        q = quantized("mxfp4", (70, 96))
        layer = Linear(q)
    x = torch.randn(96, requires_grad=True)
    y = layer(x)
    del layer
    gc.collect()
    y.sum().backward()
    assert_near(x.grad, values(q).sum(0), 1e-5)


@pytest.mark.parametrize(
    ("order", "repeat"),
    [("tiled", lambda x: x.repeat(1, 3, 1)), ("interleaved", lambda x: x.repeat_interleave(3, 1))],
)
def test_repeat_heads(order, repeat):
    x, grad = torch.randn(4, 2, 8, requires_grad=True), torch.randn(4, 6, 8)
    actual = torch.autograd.grad(ops.repeat_heads(x, 6, order), x, grad)
    torch.testing.assert_close(actual, torch.autograd.grad(repeat(x), x, grad))


def plain_moe(x, gate_up, down, ids, weights, first_bias, second_bias, join, weight_on_input):
    """A slot at a time, for autograd to differentiate."""
    y = torch.zeros_like(x)
    for (token, slot), expert in np.ndenumerate(ids.numpy()):
        if 0 <= expert < len(down):
            before, after = (weights[token, slot], 1)[:: 1 if weight_on_input else -1]
            hidden = join(before * (gate_up[expert] @ x[token] + first_bias[expert]))
            y[token] += after * (down[expert] @ hidden + second_bias[expert])
    return y


def clamped(t):
    gate, up = t[0::2].clamp(max=0.5), t[1::2].clamp(-0.5, 0.5)
    return gate * (1.702 * gate).sigmoid() * (up + 0.3)


MOE_CASES = [
    ({}, lambda t: F.silu(t[:80]) * t[80:]),
    ({"activation": "gelu", "weight_on_input": True}, lambda t: F.gelu(t[:80]) * t[80:]),
    ({"activation": "gelu_tanh"}, lambda t: F.gelu(t[:80], approximate="tanh") * t[80:]),
    ({"activation": "clamped_swiglu", "limit": 0.5, "beta": 0.3, "interleaved": True}, clamped),
    (
        {"activation": "relu2", "expert_map": torch.tensor([3, -1, 0, 4, 1])},
        lambda t: t.relu() ** 2,
    ),
]


@pytest.mark.parametrize(("options", "join"), MOE_CASES)
@pytest.mark.parametrize("floats", [False, True])
def test_gradients_through_experts(options, join, floats):
    stacks = expert_weights(projections=1 if "expert_map" in options else 2)
    biases = [torch.nn.Parameter(torch.randn(q.shape[:2]) / 4) for q in stacks]
    experts = Experts(*stacks, gate_up_bias=biases[0], down_bias=biases[1], **options)
    x, grad, (ids, weights) = torch.randn(7, 96), torch.randn(7, 96), routing(7)
    local = options.get("expert_map", torch.arange(5))[ids]
    ids[2, 0], local[2, 0], weights[2, 0] = 9, 9, torch.nan
    exact = [values(q).requires_grad_() for q in stacks]
    inputs = [x.requires_grad_(), weights.requires_grad_(), *biases]
    trained = list(experts.requires_grad_().parameters())[:2] if floats else []

    y = plain_moe(x.double(), *exact, local, weights, *biases, join, "weight_on_input" in options)
    expected = torch.autograd.grad(y, inputs + exact, grad.double())
    compiles = "limit" in options and not floats
    run = torch.compile(experts, fullgraph=True, backend="aot_eager") if compiles else experts
    actual = torch.autograd.grad(run(x, ids, weights), inputs + trained, grad)
    for pair in zip(actual, expected, strict=False):
        assert_near(*pair, 1e-3)


@pytest.mark.parametrize("shape", [(7, 96), (7, 2, 96)], ids=["by token", "by slot"])
@pytest.mark.parametrize("format", ["nvfp4", "uint4-g32"])
def test_gradients_of_the_expert_product(shape, format):
    q, ids = quantized(format, (5, 70, 96), act_order="int" in format), routing(7)[0]
    inputs, grad = (
        [torch.randn(s, requires_grad=True) for s in (shape, (5, 70))],
        torch.randn(7, 2, 70),
    )
    y = ops.matmul_experts(inputs[0], ops.handle(nibblas.pack(q)), ids, inputs[1])
    exact = (values(q)[ids] @ inputs[0].double().view(7, -1, 96, 1))[..., 0] + inputs[1][ids]
    for pair in zip(*(torch.autograd.grad(t, inputs, grad) for t in (y, exact)), strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_gradients_of_routing(scoring, renormalize):
    logits, grad = torch.randn(7, 8, requires_grad=True), torch.randn(7, 3)
    options = {"correction_bias": torch.randn(8), "scaling_factor": 2.5}
    ids, weights = ops.route(logits, 3, renormalize, scoring, **options)
    exact = (logits.softmax(1) if scoring == "softmax" else logits.sigmoid()).gather(1, ids.long())
    exact = 2.5 * exact / (exact.sum(1, keepdim=True) if renormalize else 1)
    torch.testing.assert_close(*(torch.autograd.grad(w, logits, grad) for w in (weights, exact)))


def test_other_derivatives_are_refused():
    layer, x = linear()[0], torch.randn(3, 96)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    (grad,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="matmul_backward"):
        grad.sum().backward()
    y = Experts(*expert_weights())(x, *routing(3))
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
