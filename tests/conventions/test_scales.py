"""Packing and `quantize` give a float layer the same values, which GPTQ and AWQ can hold."""

import numpy as np
import pytest
from folders import LAYER, save
from reference import BF16, decode

import nibblas

SHAPE = (128, 256)


def model(folder, dtype, size=0.02):
    """Its weights have rows that are nearly or wholly dead, as real models do."""
    weights = np.random.default_rng(0).normal(0, size, SHAPE)
    weights[:12] *= np.c_[10.0 ** -np.r_[:12]]
    weights[12] = 0
    weights = weights.astype(dtype)
    return weights.astype(np.float64), save(folder, {f"{LAYER}.weight": weights}, {})


def quantized(folder, format, **options):
    nibblas.quantize_checkpoint(folder, folder.parent / "quantized", format, **options)
    return decode(nibblas.open_checkpoint(folder.parent / "quantized")[LAYER])


def packed(folder, format, **options):
    weight = nibblas.open_checkpoint(folder).pack(LAYER, format=format, **options)
    return nibblas.matmul(np.eye(SHAPE[1], dtype=np.float32), weight).T


@pytest.mark.parametrize("options", [{}, {"rounding": "default"}])
@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("format", ["uint4-g32", "int8-channel", "fp8-block", "mxfp4", "nvfp4"])
def test_packing_agrees_with_quantize(tmp_path, format, dtype, options):
    _, folder = model(tmp_path / "floats", dtype)
    expected = quantized(folder, format, **options)
    np.testing.assert_allclose(packed(folder, format, **options), expected, rtol=1e-5, atol=1e-20)


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
@pytest.mark.parametrize(
    ("format", "target"), [("int4-g32", "awq"), ("uint4-g128", "gptq"), ("int8-g64", "gptq")]
)
def test_any_model_reaches_gptq_and_awq(tmp_path, dtype, format, target):
    weights, folder = model(tmp_path / "floats", dtype)
    values = quantized(folder, format)
    assert np.abs(values - weights).max() < (1e-3 if "8-g64" in format else 0.02)
    folders = tmp_path / "quantized", tmp_path / "converted"
    nibblas.convert_checkpoint(*folders, target, loader="transformers")
    converted = nibblas.open_checkpoint(tmp_path / "converted")[LAYER]
    np.testing.assert_array_equal(decode(converted), values)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_weights_outside_the_range_of_f16(tmp_path, dtype, size):
    weights, folder = model(tmp_path / "floats", dtype, size)
    assert np.linalg.norm(quantized(folder, "int8-g32") - weights) < 0.01 * np.linalg.norm(weights)
    with pytest.raises(ValueError, match=r"output \d+: a scale would be rounded"):
        nibblas.convert_checkpoint(tmp_path / "quantized", tmp_path / "converted", "gptq")
