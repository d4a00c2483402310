"""Ranks that read their shards from real producers' checkpoints add up to the whole layer."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from layers import assert_near, exact_moe, routing, values
from safetensors.torch import load_file

import nibblas
from nibblas.distributed import (
    ColumnParallelLinear,
    ExpertParallelExperts,
    RowParallelLinear,
    TensorParallelExperts,
)

CHECKOUT = Path(__file__).parents[2]
FIXTURES = CHECKOUT / "tests/producers/fixtures"
BLOCK = "model.layers.0."


def stored(fixture):
    return load_file(FIXTURES / fixture / "model.safetensors")


def check_linear(group, fixture, projections, format):
    names, tensors = [BLOCK + name for name in projections], stored(fixture)
    with nibblas.open_checkpoint(FIXTURES / fixture) as checkpoint:
        options = {"checkpoint": checkpoint, "format": format, "group": group}
        column = ColumnParallelLinear(names, gather_output=True, **options)
        row = RowParallelLinear(names, input_is_parallel=False, **options)
        whole = nibblas.nn.Linear(checkpoint.pack(names, format=format))
    assert column.local.out_features < whole.out_features
    assert row.local.in_features < whole.in_features

    x = torch.randn(3, whole.in_features)
    expected = whole(x)
    if f"{names[0]}.bias" in tensors:
        expected += torch.cat([tensors[f"{name}.bias"] for name in names])
    assert_near(column(x), expected, 1e-6)
    assert_near(row(x), expected)


@pytest.mark.parametrize(
    ("fixture", "projections", "format"),
    [
        ("awq", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], None),
        ("gptq-uint4-act-order", ["mlp.gate_proj"], None),
        ("ct-nvfp4", ["mlp.gate_proj", "mlp.up_proj"], None),
        ("gpt-oss", ["self_attn.o_proj"], None),
        ("float-llama", ["mlp.gate_proj"], "nvfp4"),
    ],
)
def test_linear(on_ranks, fixture, projections, format):
    on_ranks(check_linear, fixture, projections, format)


def check_experts(group, fixture, projections, options):
    *gate_up, down = (f"{BLOCK}mlp.experts.{name}_proj" for name in projections)
    tensors = stored(fixture)
    biases = {
        f"{name}_bias": tensors.get(f"{BLOCK}mlp.experts.{name}_proj_bias")
        for name in ("gate_up", "down")
    }
    with nibblas.open_checkpoint(FIXTURES / fixture) as checkpoint:
        first = torch.cat([values(checkpoint[name]) for name in gate_up], 1)
        second = values(checkpoint[down])
        experts, hidden, _ = second.shape
        inputs = torch.randn(9, hidden), *routing(9, experts)
        expected = exact_moe(inputs[0], first, second, *inputs[1:], **biases, **options)
        for kind in ExpertParallelExperts, TensorParallelExperts:
            layer = kind(gate_up, down, checkpoint=checkpoint, group=group, **options)
            assert_near(layer(*inputs), expected, 3e-4)


@pytest.mark.parametrize(
    ("fixture", "projections", "options"),
    [
        ("gpt-oss", ["gate_up", "down"], {"activation": "clamped_swiglu", "interleaved": True}),
        ("gptq-act-order-moe", ["gate", "up", "down"], {}),
        ("ct-nvfp4-moe", ["gate", "up", "down"], {}),
    ],
)
def test_experts(on_ranks, fixture, projections, options):
    on_ranks(check_experts, fixture, projections, options)


def test_the_example_runs_under_torchrun():
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone"
    example = CHECKOUT / "examples/tensor_parallel.py", FIXTURES / "awq"
    printed = subprocess.check_output(
        [*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2", *example],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=300,
    )
    with nibblas.open_checkpoint(FIXTURES / "awq") as checkpoint:
        gate, up, down = (
            values(checkpoint[f"{BLOCK}mlp.{n}_proj"]) for n in ("gate", "up", "down")
        )
    x = torch.randn(8, 64).double()
    norm = ((torch.nn.functional.silu(x @ gate.T) * (x @ up.T)) @ down.T).norm().item()
    lines = sorted(re.findall(r"holds (\S+) of 96, and \|y\| = (\S+)", printed))
    assert [held for held, _ in lines] == ["0:48", "48:96"]
    assert [float(found) for _, found in lines] == pytest.approx([norm, norm], rel=1e-4)
