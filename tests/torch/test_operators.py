"""The operators, alone and under the compiler."""

import gc
import sys

import pytest
import torch
from layers import assert_near, exact_moe, expert_weights, linear, quantized, routing, values
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import nibblas
from nibblas import ops
from nibblas.nn import Experts


def handle(q):
    return ops.handle(nibblas.pack(q))


def sample_calls():
    dense, (gate_up, down) = handle(quantized("mxfp4", (70, 96))), map(handle, expert_weights())
    first, second = (handle(q[0]) for q in expert_weights())
    x, (ids, weights) = torch.randn(3, 96), routing(3)
    trained = torch.randn(96, 2, 3).permute(1, 2, 0).requires_grad_()
    moe_options = {"interleaved": True, "down_bias": torch.randn(5, 96), "out_dtype": torch.half}
    return [
        ("matmul", (x.bfloat16(), dense), {"out_dtype": torch.float32}),
        ("matmul", (trained, dense, torch.randn(70, requires_grad=True)), {}),
        ("matmul_backward", (torch.randn(3, 70), dense, "fast", torch.half), {}),
        ("mlp", (x.half(), None, first, second), {"out_dtype": torch.float32}),
        ("gather_rows", (dense, ids, torch.half), {}),
        ("matmul_experts", (x.half(), gate_up, ids, torch.randn(5, 160), "fast"), {}),
        ("moe", (x, gate_up, down, ids, weights), moe_options),
        ("route", (x, 4), {"scoring": "sigmoid", "groups": 4, "top_groups": 2}),
        ("repeat_heads", (trained, 6, "interleaved"), {}),
    ]


@pytest.mark.parametrize(("name", "arguments", "options"), sample_calls())
def test_opcheck(name, arguments, options):
    results = torch.library.opcheck(getattr(torch.ops.nibblas, name).default, arguments, options)
    assert set(results.values()) == {"SUCCESS"}


def test_matmul_experts_and_route_pass_on_their_options():
    q, x, bias = expert_weights()[0], torch.randn(3, 96), torch.randn(5, 160)
    options = {"scoring": "sigmoid", "groups": 2, "top_groups": 1, "scaling_factor": 2.5}
    options["correction_bias"] = torch.randn(4)
    ids, weights = ops.route(x[:, :4], 2, False, **options)
    assert torch.equal(ids, nibblas.route(x[:, :4], 2, False, **options)[0])
    torch.testing.assert_close(weights, 2.5 * x.sigmoid().gather(1, ids.long()))
    expected = torch.einsum("tsnk,tk->tsn", values(q)[ids], x.double()) + bias[ids]
    assert_near(ops.matmul_experts(x, handle(q), ids, bias), expected)


class Block(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.router, self.exact_router = linear(shape=(5, 96), seed=seed)
        self.weights = expert_weights(["mxfp4", "nvfp4", "int8-g32"][seed])
        self.experts = Experts(*self.weights)

    def forward(self, x):
        x = x.to(self.router.weight.device, self.router.weight.dtype)
        y = x + self.experts(x, *ops.route(self.router(x), 2))
        return ops.repeat_heads(y.view(-1, 2, 48), 4)

    def exact(self, x):
        logits, ids = self.exact_router(x.double()).topk(2)
        y = x + exact_moe(x, *self.weights, ids, logits.softmax(-1))
        return y.view(-1, 2, 48).repeat(1, 2, 1)


@torch.no_grad()
def test_one_graph_serves_every_layer_and_row_count():
    counter = CompileCounterWithBackend("inductor")
    for seed in range(3):
        block = Block(seed)  # the one before it dies, and its graph stays cached
        gc.collect()
        compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=counter)
        for tokens in 3, 400:
            x = torch.randn(tokens, 96)
            assert_near(compiled(x), block.exact(x), 3e-4)
    assert counter.frame_count == 1


def test_compiled_gradients():
    layer, exact = linear()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(3, 96, requires_grad=True)
    (actual,) = torch.autograd.grad(compiled(x).square().sum(), x)
    assert_near(actual, torch.autograd.grad(exact(x.double()).square().sum(), x)[0])


def test_a_traced_graph_keeps_its_weight():
    layer, exact = linear()
    graph = make_fx(layer)(torch.randn(3, 96))
    del layer
    gc.collect()
    x = torch.randn(3, 96)
    assert_near(graph(x), exact(x.double()))


def test_a_weight_lives_as_long_as_its_handle():
    weight = nibblas.pack(quantized("mxfp4", (70, 96)))
    alone = sys.getrefcount(weight)
    alias = ops.handle(weight).detach()
    assert sys.getrefcount(weight) == alone + 1
    copied = alias.clone()
    del alias
    assert sys.getrefcount(weight) == alone
    with pytest.raises(ValueError, match="stands for no packed weight"):
        ops.matmul(torch.randn(96), copied)


def test_other_tensors_are_not_taken_for_handles():
    real = handle(quantized("mxfp4", (70, 96)))
    for weight in torch.randn(70, 96), torch.zeros(70, 96, dtype=torch.int64), real.T, real[:0]:
        with pytest.raises(ValueError, match="stands for no packed weight"):
            ops.matmul(torch.randn(96), weight)


def test_the_profiler_sees_a_module():
    layer = linear()[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(torch.randn(96))
    assert "nibblas::matmul" in {event.name for event in profile.events()}
