"""GGUF's formats, with the gguf package as the oracle for what their bytes mean."""

import gguf
import numpy as np
import pytest
from gguf_blocks import by_gguf
from reference import BF16, FLOATS, GGUF_FORMATS, decode, wide
from samples import (
    arrays_of,
    assert_same_bits,
    check_matmul,
    gaussian,
    random_arrays,
    random_weight,
)

import nibblas
from nibblas import layouts

each_format = pytest.mark.parametrize("format", GGUF_FORMATS)
each_rounding = pytest.mark.parametrize("rounding", [None, "search"])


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


def test_a_packed_weight_holds_the_values_of_gguf(isa, rng):
    q = any_bits(rng, "q4_k", (37, 512))
    for start in 0, 16, 31, 225, 256, 300:
        # Each row of the identity is one outlier, which meets its weights exactly.
        y = nibblas.matmul(np.eye(512 - start, dtype=np.float32), nibblas.pack(q[:, start:]))
        np.testing.assert_array_equal(y.T, by_gguf(q)[:, start:])


def test_every_cut_within_a_block(isa, rng):
    q = random_weight(rng, "q4_k", (70, 768))
    values = by_gguf(q)
    for start in range(0, 290, 7):
        cut = np.s_[:, start : int(rng.integers(start + 200, 769))]
        check_matmul(gaussian(rng, (2, q[cut].shape[1])), q[cut], decoded=wide(values[cut]))


@pytest.mark.parametrize("shape", [(4096, 4096), (2048, 768), (1024, 14336)])
def test_a_packed_weight_is_within_5_percent_of_its_size_in_gguf(rng, shape):
    elements, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType.Q4_K]
    weight = nibblas.pack(nibblas.quantize(np.ones(shape, BF16), "q4_k"))
    assert weight.nbytes <= 1.05 * np.prod(shape) / elements * block_bytes


SHAPE = 512, 1024
WEIGHTS = {
    "gaussian": lambda rng: rng.standard_normal(SHAPE) * 0.02,
    "small": lambda rng: rng.standard_normal(SHAPE) * 2e-4,
    "heavy tails": lambda rng: rng.standard_t(3, SHAPE) * 0.02,
    "uniform": lambda rng: rng.uniform(-1, 1, SHAPE),
    "positive": lambda rng: rng.uniform(0, 1, SHAPE),
    "negative": lambda rng: rng.standard_normal(SHAPE) - 3,
    "uneven": lambda rng: rng.laplace(size=SHAPE) * np.exp(rng.standard_normal(32)).repeat(32),
}

# The root mean square error of llama.cpp's Q4_K quantizer, as llama-cpp-python 0.3.38 has it, on
# those weights with the seed 0.
LLAMA_CPP_ERRORS = {
    "gaussian": 0.0014285,
    "small": 1.5014e-05,
    "heavy tails": 0.0031908,
    "uniform": 0.031534,
    "positive": 0.016854,
    "negative": 0.072748,
    "uneven": 0.3349,
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_error_is_below_that_of_llama_cpp(kind):
    weights = WEIGHTS[kind](np.random.default_rng(0)).astype(np.float32)
    plain, searched = (
        np.sqrt(
            np.mean(wide(by_gguf(nibblas.quantize(weights, "q4_k", rounding=rule)) - weights) ** 2)
        )
        for rule in (None, "search")
    )
    assert searched < plain < LLAMA_CPP_ERRORS[kind]


@each_rounding
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_short_blocks_and_constant_ones(isa, rng, dtype, rounding):
    for columns in 1, 31, 33, 257, 300:
        weights = gaussian(rng, (20, columns), dtype)
        weights[0], weights[1], weights[2, :32], weights[3, :32] = 1.5, -1.5, 0.75, -0.75
        errors = abs(decode(nibblas.quantize(weights, "q4_k", rounding=rounding)) - wide(weights))
        assert errors[:2].max() < 0.002
        assert errors[2:4, :32].max() < 0.05
        assert errors.max() < 0.4


@each_rounding
def test_weights_are_held_up_to_the_reach_of_f16_and_then_refused(isa, rng, rounding):
    reach = 65504 * 63
    weights = (rng.uniform(-1, 1, (64, 256)) * reach).astype(np.float32)
    weights[:32, ::32], weights[16:48, 1::32] = -reach, reach
    values = nibblas.quantize(weights, "q4_k", rounding=rounding).dequantize()
    assert abs(values - weights).max() < 0.15 * reach
    with pytest.raises(ValueError, match=r"q4_k holds at most 4\.12675e\+06$"):
        nibblas.quantize(weights * 1.01, "q4_k", rounding=rounding)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sub_scales": np.full((4, 10), 64)}, "sub_scales holds 64 .* at most 63"),
        ({"minimums": np.full((4, 10), 200)}, "minimums holds 200"),
        ({"minimums": None}, "needs minimums"),
        ({"minimums": np.ones((4, 2), int)}, r"must have \(4, 10\)"),
        ({"scales": np.ones((4, 2), np.float32)}, "must be float16"),
        ({"g_idx": np.zeros(300, int)}, "without sub-blocks"),
    ],
)
def test_bad_arrays_are_refused(rng, change, message):
    with pytest.raises(ValueError, match=message):
        nibblas.Quantized("q4_k", (4, 300), **random_arrays(rng, "q4_k", (4, 300)) | change)


def test_other_formats_take_no_sub_scales(rng):
    arrays = arrays_of(random_weight(rng, "uint4-g256-offset", (4, 256)))
    with pytest.raises(ValueError, match="takes no sub_scales"):
        nibblas.Quantized("uint4-g256-offset", (4, 256), sub_scales=np.ones((4, 8), int), **arrays)


def test_no_safetensors_convention_or_layout_holds_it(rng):
    weights = gaussian(rng, (256, 256))
    q = nibblas.quantize(weights, "q4_k")
    for convention in nibblas.conventions():
        with pytest.raises(ValueError, match=f"{convention} cannot hold q4_k"):
            nibblas.export_layer(q, convention)
    with pytest.raises(ValueError, match="Marlin has no form of q4_k"):
        layouts.to_marlin(q)
    with pytest.raises(ValueError, match="q4_k"):
        layouts.quantize_arranged(weights, "q4_k")
