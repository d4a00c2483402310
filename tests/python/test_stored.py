"""A convention's tensors in the caller's memory. tests/conventions checks their bytes."""

import re

import numpy as np
import pytest
from samples import assert_same_bits, random_weight
from tensors import assert_holds, tensor

import nibblas

FORMATS = {
    "float": "bf16",
    "gptq": "uint4-g32",
    "gptq-v2": "int8-g32",
    "awq": "int4-g32",
    "compressed-tensors": "uint4-g32",
    "modelopt": "nvfp4",
    "fp8": "fp8-block",
    "gpt-oss": "mxfp4",
    "quark": "mxfp4",
    "mlx": "uint4-g64-offset",
}


@pytest.mark.parametrize("shape", [(16, 128), (2, 16, 128)], ids=["dense", "stack"])
@pytest.mark.parametrize("convention", nibblas.conventions())
def test_round_trip_in_any_layout(rng, convention, shape):
    q = random_weight(rng, FORMATS[convention], shape, act_order="gptq" in convention)
    stored, expected = nibblas.export_layer(q, convention), q.dequantize()
    assert_same_bits(nibblas.import_layer(*stored).dequantize(), expected)

    tensors = {
        name: tensor(array.T).permute(list(range(array.ndim))[::-1])
        for name, array in stored.tensors.items()
    }
    whole = nibblas.import_layer(*stored._replace(tensors=tensors))
    shard = nibblas.import_layer(*stored[:3], tensors, rows=slice(3, 9), columns=slice(5, None))
    del tensors
    assert_holds(shard.dequantize(), expected[..., 3:9, 5:])
    for name, again in nibblas.export_layer(whole, convention).tensors.items():
        assert_holds(again, stored.tensors[name])


def test_bytes_that_need_no_change_are_borrowed(rng):
    stored = nibblas.export_layer(random_weight(rng, "mxfp4", (2, 8, 64)), "gpt-oss")
    assert stored.tensors.keys() == {"blocks", "scales"}
    q = nibblas.import_layer(*stored, experts=slice(1, 2))
    assert np.shares_memory(q.codes, stored.tensors["blocks"][1])


def test_options_of_an_export(rng):
    q = random_weight(rng, "int8-g64", (8, 128))
    stored = nibblas.export_layer(
        q, "compressed-tensors", format="int8-g32", scale_dtype="f4", unpacked=True
    )
    found = {name: (array.dtype, array.shape) for name, array in stored.tensors.items()}
    assert found == {"weight": (np.int8, (8, 128)), "weight_scale": (np.float32, (8, 4))}
    assert_same_bits(nibblas.import_layer(*stored).dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s._replace(convention="ggml"), "ggml"),
        (lambda s: s._replace(format="mxfp4"), "mxfp4"),
        (lambda s: s._replace(shape=(8, 128)), "qweight"),
        (lambda s: s._replace(shape=(0, 8, 64)), "(0, 8, 64)"),
        (lambda s: s._replace(tensors={}), "qweight"),
        (lambda s: s._replace(tensors=s.tensors | {"zeros": 0}), "has 'zeros'"),
        (lambda s: s._replace(tensors=s.tensors | {"weight": 0}), "both 'qweight' and 'weight'"),
        (lambda s: s._replace(tensors=s.tensors | {"weight_scale_2": 0}), "has 'weight_scale_2'"),
        (lambda s: s._replace(tensors=s.tensors | {"scales": np.ones([1] * 9)}), "9 axes"),
        (lambda s: s._replace(tensors=s.tensors | {"scales": None}), "scales has dtype object"),
    ],
)
def test_is_refused(rng, change, message):
    stored = nibblas.export_layer(random_weight(rng, "uint4-g32", (8, 64)), "awq")
    with pytest.raises(ValueError, match=re.escape(message)):
        nibblas.import_layer(*change(stored))


@pytest.mark.parametrize(
    ("convention", "own", "other"),
    [
        ("modelopt", "weight_scale_2", "weight_global_scale"),
        ("compressed-tensors", "weight_global_scale", "weight_scale_2"),
        ("compressed-tensors", "weight_scale", "input_scale"),
    ],
)
def test_a_scale_is_not_taken_under_a_name_with_another_meaning(rng, convention, own, other):
    stored = nibblas.export_layer(random_weight(rng, "nvfp4", (8, 64)), convention)
    stored.tensors[other] = stored.tensors.pop(own)
    with pytest.raises(ValueError, match=f"has '{other}'"):
        nibblas.import_layer(*stored)
