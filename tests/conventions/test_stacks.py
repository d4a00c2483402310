"""Experts that share one tensor, with their axes either way round."""

import numpy as np
import pytest
import reference
from dialects import DIALECTS, elements, scales
from folders import EXPERTS, assert_same_values, example, load, refusal, save
from reference import BF16, BOUNDS, decode
from samples import arrays_of, gaussian

import nibblas

# The hidden and the inner size. In the first two, one of the projections is square.
SIZES = [(256, 128), (256, 256), (160, 288)]


def pair(dialect, format, hidden, inner):
    shapes = {"gate_up_proj": (3, 2 * inner, hidden), "down_proj": (3, hidden, inner)}
    weights = {f"{EXPERTS}.{name}": example(dialect, format, s)[0] for name, s in shapes.items()}
    return weights, DIALECTS[dialect].config(weights[f"{EXPERTS}.down_proj"])


def assert_opens(folder, weights, tensors, config):
    checkpoint = nibblas.open_checkpoint(save(folder, tensors, config))
    for name, q in weights.items():
        assert (checkpoint.layers[name].shape, checkpoint.layers[name].axes) == (
            q.shape,
            "standard",
        )
        assert_same_values(checkpoint[name], q)
        cut = {"experts": slice(1, 3), "rows": slice(9, 150), "columns": slice(37, 121)}
        x, ids = gaussian(np.random.default_rng(0), (1, 84)), np.int32([[1, 0]])
        y = nibblas.matmul_experts(x, checkpoint.pack(name, **cut), ids)
        expected = reference.expert_product(x, decode(q)[*cut.values()], ids)
        expected.check(y, BOUNDS["accurate"])


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dialect", "format", "ending"),
    [
        ("modelopt", "nvfp4", "_weight_scale"),
        ("modelopt", "fp8-tensor", "_weight_scale"),
        ("modelopt", "fp8-channel", "_weight_scale"),
        ("fp8", "fp8-block", "_scale_inv"),
        ("ct-float", "mxfp8", "_scale"),
        ("quark", "mxfp4", "_weight_scale"),
    ],
)
def test_floats_either_way(tmp_path, dialect, format, ending, transposed, sizes):
    weights, config = pair(dialect, format, *sizes)
    tensors = {}
    for name, q in weights.items():
        planes = {name: elements(q), name + ending: scales(q)}
        tensors |= {key: plane.mT if transposed else plane for key, plane in planes.items()}
        tensors[f"{name}_bias"] = np.zeros(q.shape[:2], BF16)
        if format == "nvfp4":
            tensors[f"{name}_weight_scale_2"] = q.global_scale
    assert_opens(tmp_path, weights, tensors, config)


def test_a_square_stack_from_modelopt_is_transposed(tmp_path):
    q, _, config = example("modelopt", "fp8-channel", (3, 160, 160))
    name = f"{EXPERTS}.down_proj"
    tensors = {name: elements(q).mT, f"{name}_weight_scale": q.scales[..., 0]}
    assert_opens(tmp_path, {name: q}, tensors, config)


def test_blocks_along_the_outputs(tmp_path):
    """A producer that knew nothing of the transposition quantized along the last axis."""
    tensors = {}
    for name, shape in {"gate_up_proj": (2, 64, 192), "down_proj": (2, 96, 64)}.items():
        q, _, config = example("modelopt", "mxfp8", shape)
        tensors |= {f"{EXPERTS}.{name}": elements(q), f"{EXPERTS}.{name}_weight_scale": q.scales}
    assert "along the outputs" in refusal(save(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("dialect", "format"),
    [("ct-packed", "uint4-g32"), ("ct-int", "uint8-channel"), ("ct-float", "nvfp4")],
)
def test_compressed_tensors_parameters(tmp_path, dialect, format):
    weights, config = pair(dialect, format, 160, 288)
    tensors = {}
    for name, q in weights.items():
        own = DIALECTS[dialect].tensors(name, q)
        tensors |= {key.replace(".weight", ""): array for key, array in own.items()}
        if dialect == "ct-packed":
            tensors[f"{name}_shape"] = np.int64(q.shape)
    assert_opens(tmp_path, weights, tensors, config)
    tensors[f"{EXPERTS}.down_proj_rotation"] = np.ones((3, 8, 8), BF16)
    assert "_rotation" in refusal(save(tmp_path, tensors, config))


def test_a_scale_for_the_gate_and_one_for_the_up_projection(tmp_path):
    q, _, _ = example("modelopt", "fp8-channel", (3, 192, 160))
    halves, name = q.scales[:, ::96], f"{EXPERTS}.gate_up_proj"
    q = nibblas.Quantized(q.format, q.shape, **arrays_of(q) | {"scales": halves.repeat(96, 1)})
    tensors = {name: elements(q), f"{name}_scale_inv": halves}
    assert_opens(tmp_path, {name: q}, tensors, example("fp8", "fp8-tensor")[2])


def test_each_expert_keeps_its_input_scale(tmp_path):
    weights, config = pair("fp8", "fp8-tensor", 64, 96)
    tensors = {}
    for name, q in weights.items():
        tensors |= {name: elements(q), f"{name}_scale_inv": q.scales}
        tensors[f"{name}_activation_scale"] = np.float32([1, 2, 3])
    save(tmp_path / "in", tensors, config | {"model_type": "qwen3_moe"})
    nibblas.convert_checkpoint(tmp_path / "in", tmp_path / "out", "modelopt")
    written = load(tmp_path / "out")
    assert [written[f"{EXPERTS}.{expert}.up_proj.input_scale"] for expert in range(3)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("shape", "sizes", "axes"),
    [
        ((2, 96, 64), {"moe_intermediate_size": 96}, "standard"),
        ((2, 64, 96), {"moe_intermediate_size": 96}, "transposed"),
        ((2, 64, 32), {"moe_intermediate_size": 64, "moe_latent_size": 32}, "standard"),
        ((2, 64, 32), {"moe_intermediate_size": 96}, "unknown"),  # of another tower
        ((2, 64, 64), {"moe_intermediate_size": 64}, "unknown"),
    ],
)
def test_the_axes_of_floats_are_right_or_unknown(tmp_path, shape, sizes, axes):
    name = f"{EXPERTS}.up_proj"
    save(tmp_path, {name: np.ones(shape, BF16)}, {"hidden_size": 64} | sizes)
    assert nibblas.open_checkpoint(tmp_path).layers[name].axes == axes
