"""A gradient is right, or asking for it is an error."""

import gc

import pytest
import torch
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
    layer.requires_grad_()
    actual = torch.autograd.grad(layer(x), (x, layer.bias), grad)
    expected = torch.autograd.grad(exact(x.double()), (x, exact.bias), grad.double())
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, 1e-5)


def test_the_gradient_follows_act_order_and_ignores_the_precision():
    q = quantized("uint4-g32", (70, 96), act_order=True)
    x = torch.randn(96, requires_grad=True)
    Linear(q, precision="fast")(x).sum().backward()
    assert_near(x.grad, values(q).sum(0), 1e-5)


def test_gradients_under_autocast_and_of_the_bias_alone():
    layer, exact = linear()
    x = torch.randn(3, 96, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        layer(x).sum().backward()
    assert_near(x.grad, exact.weight.sum(0).expand(3, -1), 4e-3)
    layer.requires_grad_()(x.detach()).sum().backward()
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


def calls_without_gradients():
    gate_up, down = expert_weights()
    experts, handle = Experts(gate_up, down), ops.handle(nibblas.pack(gate_up))
    x, (ids, weights) = torch.randn(3, 96), routing(3)
    return {
        "moe, by x": lambda scale: experts(x * scale, ids, weights),
        "moe, by the router": lambda scale: experts(x, ids, weights * scale),
        "matmul_experts": lambda scale: ops.matmul_experts(x * scale, handle, ids),
        "route": lambda scale: ops.route(x * scale, 2)[1],
    }


@pytest.mark.parametrize("name", calls_without_gradients())
@pytest.mark.parametrize("compiled", [False, True])
def test_a_missing_gradient_is_an_error_only_in_the_backward_pass(name, compiled):
    call = calls_without_gradients()[name]
    run = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    y = run(torch.ones((), requires_grad=True))
    assert torch.equal(y, call(1))
    with pytest.raises(NotImplementedError, match=f"{name.split(',')[0]} has no gradient"):
        y.sum().backward()


def test_other_derivatives_are_refused():
    layer, x = linear()[0], torch.randn(3, 96)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        layer(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(layer, (x,), (x,))
    (grad,) = torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="matmul_backward"):
        grad.sum().backward()
