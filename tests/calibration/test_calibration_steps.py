"""The steps of calibration, each against its definition."""

from unittest import mock

import pytest
import tiny_models
import torch

import nibblas
from nibblas._quantizing import PlannedLayer
from nibblas.calibration._moments import Moments
from nibblas.calibration._passes import Call
from nibblas.calibration._replay import Replay, make_restartable
from nibblas.calibration._rounding import round_matrix
from nibblas.calibration._targets import Inputs
from nibblas.calibration._tracing import Depths, Matrix, Trace


def correlated(count, width, seed):
    random = torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=random) / torch.arange(1, width + 1)[:, None]
    return torch.randn(count, width, generator=random) @ mixing


def distance(ours, exact):
    return (ours - exact).norm() / exact.norm()


def test_moments_are_sums_over_all_batches():
    left, right = correlated(900, 600, 0).bfloat16(), correlated(900, 70, 1).bfloat16()
    own, crossed = Moments(), Moments()
    for rows in slice(3), slice(3, 700), slice(700, None):
        own.add(left[rows])
        crossed.add(left[rows], right[rows])
    assert distance(own.total(), left.double().T @ left.double()) < 1e-5
    assert distance(crossed.total(), left.double().T @ right.double()) < 2e-2


def test_the_aim_undoes_what_the_inputs_and_the_residual_lost():
    weights, exact = torch.randn(24, 32), torch.randn(4000, 32)
    seen = exact + 0.3 * exact.roll(1, 1)
    drift = 0.5 * exact[:, :24]
    inputs = Inputs(weights, is_added=True)
    inputs.add(exact, seen, (torch.zeros_like(drift), drift))
    aim = inputs.solve().aim(weights, slice(None))
    wanted = exact @ weights.T
    assert distance(seen @ aim.T + drift, wanted) < 0.4 * distance(seen @ weights.T + drift, wanted)


def test_the_outputs_curvature_moves_errors_to_where_they_cost_less():
    torch.manual_seed(0)
    weights, x, gradients = torch.randn(192, 64), correlated(500, 64, 0), correlated(900, 192, 1)
    layer = PlannedLayer("", "int4-g32", weights.shape, 0, 0, None)

    def cost(curvature):
        planes = round_matrix(weights, layer, None, x.T @ x, curvature)
        errors = nibblas.Quantized(layer.format, layer.shape, **planes).dequantize() - weights
        return (gradients @ errors @ x.T).square().sum()

    assert cost(gradients.T @ gradients) < 0.5 * cost(None)


def second_block(model):
    """The block, and what the model passes to it."""
    block = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))[1]
    calls = []
    with block.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(Call(1, args, kwargs)), with_kwargs=True
    ):
        model(tiny_models.PROMPT, use_cache=False)
    return block, calls[0]


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3", "falcon", "mamba"])
@torch.no_grad()
def test_a_replay_sees_what_a_plain_run_would(kind):
    """Each stage's weights change once their inputs are known, as they do when they are rounded."""
    block, call = second_block(tiny_models.build(kind, experts_implementation="eager").eval())
    weights = {k: v for k, v in block.named_parameters() if v.ndim > 1 and "mlp.gate.w" not in k}
    exact, depths = Trace(weights), Depths(weights)
    exact.run(block, call, depths)
    assert len(set(depths.of.values())) > 1

    unrounded, seen = set(exact.inputs), {}
    make_restartable(block)
    replay = Replay(weights, exact, unrounded)
    replay.start(block, call)
    for depth in sorted(set(depths.of.values())):
        stage = [each for each in unrounded if depths.of[each.parameter] == depth]
        replay.advance(stage)
        seen |= replay.inputs
        for name in {each.parameter for each in stage}:
            weights[name] *= 1.001  # too little to change the choice of experts
        unrounded -= set(stage)
    output = replay.advance(())

    for module in block.modules():
        del module.forward
    plain = Trace(weights)
    torch.testing.assert_close(output, plain.run(block, call))
    torch.testing.assert_close(seen, plain.inputs)
    if kind == "llama":
        added = "self_attn.o_proj.weight", "mlp.down_proj.weight"
        assert exact.added == {Matrix(name, None) for name in added}


@torch.no_grad()
def test_a_trace_on_the_librarys_kernels_gives_the_blocks_own_output(monkeypatch):
    block, call = second_block(tiny_models.build("llama").eval())
    weights = {k: v for k, v in block.named_parameters() if v.ndim > 1}
    rounded = {name: nibblas.quantize(weight, "int4-g32") for name, weight in weights.items()}
    for name, weight in weights.items():
        weight.copy_(rounded[name].dequantize())
    expected = call.run(block) - call.hidden

    monkeypatch.setattr(nibblas._core, "attend", mock.Mock(wraps=nibblas._core.attend))
    assert distance(Trace(weights).run(block, call) - call.hidden, expected) < 1e-4
    nibblas._core.attend.assert_called_once()

    packed = {Matrix(name, None): nibblas.pack(values) for name, values in rounded.items()}
    for weight in weights.values():
        weight.zero_()
    assert distance(Trace(weights, packed).run(block, call) - call.hidden, expected) < 0.05
