"""Exported layers and converted checkpoints hold the very bytes that the reference writers give."""

import numpy as np
import pytest
from dialects import DIALECTS, SPELLINGS
from folders import LAYER, STACK, assert_reads, assert_same_values, example, load, write
from reference import BF16, decode
from samples import arrays_of, assert_same_bits

import nibblas

TARGETS = {"gptq": "gptq", "gptq-v2": "gptq", "awq": "awq", "modelopt": "modelopt"} | dict.fromkeys(
    ["ct-packed", "ct-float"], "compressed-tensors"
)
CONVERSIONS = [
    ("int4-g32", "ct-packed", "gptq"),
    ("int8-g64", "ct-packed", "gptq"),
    ("int4-channel", "ct-packed", "gptq"),
    ("uint4-g32", "awq", "gptq-v2"),
    ("uint4-g32", "gptq", "awq"),
    ("int4-g64", "gptq", "awq"),
    ("uint4-g32", "awq", "ct-packed"),
    ("int4-g32", "gptq", "ct-packed"),
    ("uint8-channel", "gptq-v2", "ct-packed"),
    ("nvfp4", "modelopt", "ct-float"),
    ("mxfp4", "quark", "ct-float"),
    ("mxfp8", "mlx", "ct-float"),
    ("fp8-block", "fp8", "ct-float"),
    ("fp8-channel", "modelopt", "ct-float"),
    ("nvfp4", "ct-float", "modelopt"),
    ("mxfp8", "ct-float", "modelopt"),
    ("fp8-block", "fp8", "modelopt"),
]


def weight_for(format, target, shape, act_order=False):
    """It has the target's scale type, and no zero point of 0, which GPTQ v1 holds badly."""
    q = DIALECTS[target].random_weight(np.random.default_rng(7), format, shape, act_order)
    if q.zeros is None:
        return q
    return nibblas.Quantized(format, shape, **arrays_of(q) | {"zeros": np.maximum(q.zeros, 1)})


def convert(folder, source, q, target):
    nibblas.convert_checkpoint(
        write(folder / "in", source, q), folder / "out", target, loader="nibblas"
    )
    return folder / "out"


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert_same_bits(actual[name], np.array(array, order="C"))


@pytest.mark.parametrize(("dialect", "format"), SPELLINGS)
@pytest.mark.parametrize("experts", [(), (3,)])
def test_a_layer_in_memory(dialect, format, experts):
    written = DIALECTS[dialect]
    experts = (3,) if dialect == "gpt-oss" else experts
    for size, act_order in [((1, 128), False), ((131, 384), written.act_order and "-g" in format)]:
        q = weight_for(format, dialect, (*experts, *written.round_up(format, *size)), act_order)
        tensors = {name.lstrip("._"): array for name, array in written.tensors("", q).items()}
        assert_same_values(nibblas.import_layer(written.convention, format, q.shape, tensors), q)
        if dialect == "quark" and format != "mxfp4":
            continue  # these are read, but not written
        stored = nibblas.export_layer(q, written.convention, unpacked=dialect == "ct-int")
        assert_same_tensors(stored.tensors, tensors)


@pytest.mark.parametrize(("format", "source", "target"), CONVERSIONS)
@pytest.mark.parametrize("experts", [(), (3,)])
def test_converted_tensors(tmp_path, format, source, target, experts):
    source = "modelopt" if experts and source == "mlx" else source
    q = weight_for(format, target, (*experts, 264, 320))
    output = convert(tmp_path, source, q, TARGETS[target])
    assert_same_tensors(load(output), load(write(tmp_path / "expected", target, q)))
    assert_reads(output, q, STACK if experts else LAYER)


def test_act_order_is_carried_to_gptq(tmp_path):
    q = weight_for("int4-g32", "gptq", (24, 160), act_order=True)
    output = convert(tmp_path, "ct-packed", q, "gptq")
    assert_same_tensors(load(output), DIALECTS["gptq"].tensors(LAYER, q))
    assert nibblas.open_checkpoint(output).config["quantization_config"]["desc_act"]


def test_a_zero_point_of_zero_is_carried_to_gptq(tmp_path):
    q, _, _ = example("awq", "uint4-g32")
    assert (q.zeros == 0).any()
    assert_reads(convert(tmp_path, "awq", q, "gptq"), q)


@pytest.mark.parametrize(
    ("format", "source", "target", "act_order"),
    [
        ("uint4-g32", "gptq", "awq", True),
        ("int8-g64", "gptq", "awq", False),
        ("mxfp4", "quark", "gptq", False),
        ("uint4-g32-offset", "mlx", "compressed-tensors", False),
        ("int4-g32", "gptq", "modelopt", False),
    ],
)
def test_values_that_the_target_cannot_hold(tmp_path, format, source, target, act_order):
    with pytest.raises(ValueError, match=target):
        convert(tmp_path, source, example(source, format, act_order=act_order)[0], target)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name not in ("float", "gpt-oss")])
def test_expanding_rounds_each_value_to_bf16(tmp_path, dialect):
    q, _, _ = example(dialect, DIALECTS[dialect].formats[0])
    expected = {f"{LAYER}.weight": decode(q).astype(np.float32).astype(BF16)}
    actual = load(convert(tmp_path, dialect, q, "bf16"))
    assert actual.keys() == expected.keys()
    np.testing.assert_array_equal(actual[f"{LAYER}.weight"], expected[f"{LAYER}.weight"])
