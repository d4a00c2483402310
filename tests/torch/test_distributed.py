"""Each test runs one of the `check` functions on 2 and on 3 ranks.

No size here divides into whole groups, so every cut falls inside one, and some inside a byte.
"""

import pytest
import torch
import torch.distributed as dist
from layers import assert_near, exact_moe, expert_weights, quantized, routing, values

import nibblas
from nibblas.distributed import (
    ColumnParallelLinear,
    ExpertParallelExperts,
    RowParallelLinear,
    TensorParallelExperts,
    shard,
)

WEIGHTS = [
    ("mxfp4", False),
    ("nvfp4", False),
    ("fp8-block", False),
    ("uint4-g128", False),
    ("uint4-g32", True),
]


def check_shard(group):
    expected = {2: [(0, 32), (32, 56)], 3: [(0, 24), (24, 40), (40, 56)]}
    own = expected[dist.get_world_size(group)][dist.get_rank(group)]
    assert shard(56, group, multiple_of=8) == slice(*own)


def test_shard(on_ranks):
    on_ranks(check_shard)


def check_linear(group, format, act_order):
    q, bias = quantized(format, (203, 301), act_order=act_order), torch.randn(203)
    x = torch.randn(2, 3, 301)
    whole = nibblas.nn.Linear(q, bias)(x)
    assert_near(whole, x.double() @ values(q).T + bias)
    assert torch.equal(ColumnParallelLinear(q, bias, group=group)(x), whole[..., shard(203, group)])
    assert torch.equal(ColumnParallelLinear(q, bias, group=group, gather_output=True)(x), whole)
    assert_near(RowParallelLinear(q, bias, group=group)(x[..., shard(301, group)]), whole)
    assert_near(RowParallelLinear(q, bias, group=group, input_is_parallel=False)(x), whole)


@pytest.mark.parametrize(("format", "act_order"), WEIGHTS)
def test_linear(on_ranks, format, act_order):
    on_ranks(check_linear, format, act_order)


def check_partial_sums(group):
    """The first rank's sum needs nine bits, and the last one's cancels all but one."""
    weight = torch.zeros(4, 96)
    weight[:, :2], weight[:, -1] = torch.tensor([256.0, 1.0]), -256
    layer = RowParallelLinear(
        nibblas.quantize(weight, "bf16"), group=group, input_is_parallel=False
    )
    x = torch.ones(96)
    results = [layer(x.bfloat16())]
    with torch.autocast("cpu"):
        results.append(layer(x))
    assert [(y.dtype, y.tolist()) for y in results] == [(torch.bfloat16, [1, 1, 1, 1])] * 2


def test_partial_sums_stay_in_float32(on_ranks):
    on_ranks(check_partial_sums)


def check_fused_projections(group):
    q, bias, x = quantized("mxfp4", (120, 64)), torch.randn(120), torch.randn(3, 64)
    whole = nibblas.nn.Linear(q, bias)(x)
    own = [part[:, shard(part.shape[1], group, 8)] for part in whole.split([88, 32], -1)]
    for weight, sections in (q, [88, 32]), ([q[:88], q[88:]], None):
        options = {"sections": sections, "multiple_of": 8, "group": group}
        layer = ColumnParallelLinear(weight, bias, **options)
        assert all(map(torch.equal, layer(x).split(layer.local_sections, -1), own))
        assert torch.equal(
            ColumnParallelLinear(weight, bias, gather_output=True, **options)(x), whole
        )


def test_each_fused_projection_is_cut(on_ranks):
    on_ranks(check_fused_projections)


def check_gradients(group, joined):
    up, down = quantized("mxfp4", (203, 96)), quantized("int4-g32", (96, 203))
    biases = [torch.nn.Parameter(torch.randn(length)) for length in (203, 96)]
    first = ColumnParallelLinear(up, biases[0], gather_output=joined, group=group)
    second = RowParallelLinear(down, biases[1], input_is_parallel=not joined, group=group)
    x, grad = torch.randn(3, 96, requires_grad=True), torch.randn(3, 96)
    actual = torch.autograd.grad(second(first(x).tanh()), (x, first.local.bias, second.bias), grad)
    exact = (x.double() @ values(up).T + biases[0]).tanh() @ values(down).T + biases[1]
    x_grad, up_grad, down_grad = torch.autograd.grad(exact, (x, *biases), grad.double())
    for pair in zip(actual, (x_grad, up_grad[shard(203, group)], down_grad), strict=True):
        assert_near(*pair, 3e-4)


@pytest.mark.parametrize("joined", [False, True])
def test_gradients(on_ranks, joined):
    on_ranks(check_gradients, joined)


def check_experts(group, format, act_order, options):
    projections = 1 if options.get("activation") == "relu2" else 2
    weights = expert_weights(format, 5, 96, 203, projections, act_order=act_order)
    options["gate_up_bias"] = torch.randn(5, 203 * projections)
    options["down_bias"] = torch.randn(5, 96)
    for kind in ExpertParallelExperts, TensorParallelExperts:
        layer = kind(*weights, group=group, **options)
        for tokens in 1, 9:
            x = torch.randn(tokens, 96)
            expected = exact_moe(x, *weights, *routing(tokens), **options)
            assert_near(layer(x, *routing(tokens)), expected, 3e-4)


@pytest.mark.parametrize(("format", "act_order"), WEIGHTS)
def test_experts(on_ranks, format, act_order):
    on_ranks(check_experts, format, act_order, {})


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "clamped_swiglu", "interleaved": True},
        {"activation": "relu2", "weight_on_input": True},
    ],
)
def test_expert_options(on_ranks, options):
    on_ranks(check_experts, "mxfp4", False, options)


def check_refusals(group):
    q, (gate_up, down) = quantized("mxfp4", (70, 96)), expert_weights()
    for make, message in [
        (lambda: ColumnParallelLinear(nibblas.pack(q), group=group), "must be a Quantized"),
        (lambda: ColumnParallelLinear("a.name", group=group), "with checkpoint="),
        (lambda: ColumnParallelLinear(gate_up, group=group), r"not \[N, K\]"),
        (lambda: ColumnParallelLinear(q, torch.zeros(35), group=group), "of the whole layer"),
        (lambda: ColumnParallelLinear(q, multiple_of=8, group=group), "must divide the length 70"),
        (lambda: ColumnParallelLinear(q, sections=[30, 30], group=group), "add up to 70"),
        (lambda: RowParallelLinear([q, q[:, :64]], group=group), "disagree"),
        (lambda: RowParallelLinear(q, format="nvfp4", group=group), "quantized already"),
        (lambda: RowParallelLinear(q, input_is_parallel=False, group=group)(torch.ones(99)), "99"),
        (lambda: ExpertParallelExperts(gate_up[:1], down[:1], group=group), "too short"),
        (lambda: TensorParallelExperts(gate_up, down[:, :, :64], group=group), "unfit"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_every_rank_refuses_bad_arguments(on_ranks):
    on_ranks(check_refusals)


@torch.no_grad()
def check_compiled(group):
    first = ColumnParallelLinear(quantized("mxfp4", (203, 96)), gather_output=True, group=group)
    second = RowParallelLinear(quantized("mxfp4", (96, 203)), input_is_parallel=False, group=group)
    experts = ExpertParallelExperts(*expert_weights(), group=group)

    def block(x, ids, weights):
        return experts(second(first(x)), ids, weights)

    arguments = torch.randn(3, 96), *routing(3)
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), block(*arguments))


def test_the_layers_compile(ranks):
    ranks.run(2, check_compiled)
