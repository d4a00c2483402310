"""GGUF's formats, with the gguf package as the oracle for what their bytes mean."""

import numpy as np
import pytest
from gguf_blocks import by_gguf
from reference import GGUF_FORMATS, decode
from samples import (
    arrays_of,
    assert_same_bits,
    gaussian,
    random_arrays,
    random_weight,
)

import nibblas
from nibblas import layouts

each_format = pytest.mark.parametrize("format", GGUF_FORMATS)


def any_bits(rng, format, shape):
    """Every code and integer, under finite floats of either sign and any size."""
    arrays = random_arrays(rng, format, shape)
    for name in arrays.keys() & {"scales", "offsets"}:
        sizes, signs = (rng.integers(top, size=arrays[name].shape) for top in (0x7C00, 2))
        arrays[name] = (sizes | signs << 15).astype(np.uint16).view(np.float16)
    if "minimums" in arrays:
        arrays["minimums"] = rng.permuted(arrays["sub_scales"])
    return nibblas.Quantized(format, shape, **arrays)


@each_format
def test_values_are_those_of_gguf(isa, rng, format):
    q = any_bits(rng, format, (3, 37, 768))
    assert_same_bits(q.dequantize(), by_gguf(q))
    assert_same_bits(decode(q).astype(np.float32), by_gguf(q))


@each_format
def test_a_shard_expands_wherever_it_is_cut(isa, rng, format):
    q = any_bits(rng, format, (3, 768))
    values = by_gguf(q)
    for start in range(0, 290, 7):
        cut = np.s_[1:, start : int(rng.integers(start + 1, 769))]
        assert_same_bits(q[cut].dequantize(), values[cut])


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("q4_k", {"sub_scales": np.full((4, 10), 64)}, "sub_scales holds 64 .* at most 63"),
        ("q4_k", {"minimums": np.full((4, 10), 200)}, "minimums holds 200"),
        ("q4_k", {"minimums": None}, "needs minimums"),
        ("q3_k", {"sub_scales": np.full((4, 19), 32)}, "holds 32 .* at least -32 and at most 31"),
        ("iq4_xs", {"sub_scales": np.full((4, 10), -33)}, "holds -33"),
        ("q6_k", {"sub_scales": np.full((4, 19), 128, np.uint8)}, "holds 128"),
        ("q6_k", {"minimums": np.ones((4, 19), int)}, "takes no minimums"),
        ("q5_0", {"high_bits": None}, "needs high_bits"),
        ("q6_k", {"high_bits": np.zeros((4, 38), np.uint8)}, r"must have \(4, 75\)"),
        ("q4_0", {"high_bits": np.zeros((4, 38), np.uint8)}, "takes no high_bits"),
        ("q5_0", {"g_idx": np.zeros(300, int)}, "g_idx is for the int and uint formats"),
        ("q4_k", {"minimums": np.ones((4, 2), int)}, r"must have \(4, 10\)"),
        ("q4_k", {"scales": np.ones((4, 2), np.float32)}, "must be float16"),
        ("q4_k", {"g_idx": np.zeros(300, int)}, "g_idx is for the int and uint formats"),
    ],
)
def test_bad_arrays_are_refused(rng, format, change, message):
    with pytest.raises(ValueError, match=message):
        nibblas.Quantized(format, (4, 300), **random_arrays(rng, format, (4, 300)) | change)


def test_other_formats_take_no_sub_scales(rng):
    arrays = arrays_of(random_weight(rng, "uint4-g256-offset", (4, 256)))
    with pytest.raises(ValueError, match="takes no sub_scales"):
        nibblas.Quantized("uint4-g256-offset", (4, 256), sub_scales=np.ones((4, 8), int), **arrays)


@each_format
def test_no_safetensors_convention_or_layout_holds_them(rng, format):
    weights = gaussian(rng, (256, 256))
    q = nibblas.quantize(weights, format)
    for convention in nibblas.conventions():
        with pytest.raises(ValueError, match=f"{convention} cannot hold {format}"):
            nibblas.export_layer(q, convention)
    with pytest.raises(ValueError, match=f"Marlin has no form of {format}"):
        layouts.to_marlin(q)
    with pytest.raises(ValueError, match=format):
        layouts.quantize_arranged(weights, format)


def test_f32_holds_every_float_and_exports_as_one(isa, rng):
    weights = gaussian(rng, (5, 37)) * np.float32(2) ** rng.integers(-149, 120, (5, 37), np.int16)
    q = nibblas.quantize(weights, "f32")
    assert_same_bits(q[:, 3:].dequantize(), weights[:, 3:])
    assert_same_bits(nibblas.export_layer(q, "float").tensors["weight"], weights)
