"""Quantizing to GGUF's formats, beside llama.cpp. test_quantize.py has what all formats promise."""

import gguf
import numpy as np
import pytest
from gguf_blocks import by_gguf, gguf_type
from producers import block_errors, per_element
from reference import (
    BF16,
    FLOATS,
    GGUF_FORMATS,
    IQ4,
    SUB_BLOCKS,
    decode,
    spec,
    unpacked_codes,
    wide,
)
from samples import assert_same_arrays, gaussian

import nibblas

each_format = pytest.mark.parametrize("format", GGUF_FORMATS)
each_rounding = pytest.mark.parametrize("rounding", [None, "search"])

SHAPE = 128, 1024
WEIGHTS = {
    "gaussian": lambda rng: rng.standard_normal(SHAPE) * 0.02,
    "small": lambda rng: rng.standard_normal(SHAPE) * 2e-4,
    "heavy tails": lambda rng: rng.standard_t(3, SHAPE) * 0.02,
    "uniform": lambda rng: rng.uniform(-1, 1, SHAPE),
    "positive": lambda rng: rng.uniform(0, 1, SHAPE),
    "negative": lambda rng: rng.standard_normal(SHAPE) - 3,
    "uneven": lambda rng: rng.laplace(size=SHAPE) * np.exp(rng.standard_normal(32)).repeat(32),
}

# The root mean square error of llama.cpp's quantizers, as llama-cpp-python 0.3.38 has them, on each
# kind of weights with the seed 0. The gguf package has the other formats' quantizers.
LLAMA_CPP_ERRORS = {
    "iq4_nl": [0.001526, 1.529e-05, 0.003474, 0.0369, 0.03474, 0.1933, 0.459],
    "q2_k": [0.005947, 5.947e-05, 0.01193, 0.1342, 0.07883, 0.2941, 1.796],
    "q3_k": [0.003022, 3.023e-05, 0.006499, 0.0722, 0.06294, 0.3102, 0.9135],
    "q4_k": [0.001433, 1.503e-05, 0.003172, 0.03156, 0.01688, 0.07303, 0.4348],
    "q5_k": [0.0007259, 8.634e-06, 0.001607, 0.01596, 0.008326, 0.03799, 0.2196],
    "q6_k": [0.0003559, 1.045e-05, 0.0008742, 0.007648, 0.007586, 0.03814, 0.1111],
    "iq4_xs": [0.001538, 2.978e-05, 0.003512, 0.03722, 0.03502, 0.1951, 0.4659],
}


def weights_of(kind):
    return WEIGHTS[kind](np.random.default_rng(0)).astype(np.float32)


@pytest.mark.parametrize("format", LLAMA_CPP_ERRORS)
def test_the_error_is_below_that_of_llama_cpp(format):
    for kind, theirs in zip(WEIGHTS, LLAMA_CPP_ERRORS[format], strict=True):
        weights = weights_of(kind)
        plain, searched = (
            np.sqrt(np.mean(wide(by_gguf(q) - weights) ** 2))
            for q in (nibblas.quantize(weights, format, rounding=r) for r in (None, "search"))
        )
        assert searched < plain < theirs, kind


@pytest.mark.parametrize("format", sorted({*GGUF_FORMATS} - {*LLAMA_CPP_ERRORS}))
def test_no_block_has_more_error_than_in_llama_cpp(format):
    weights = np.concatenate([weights_of(kind) for kind in WEIGHTS])
    theirs = gguf.dequantize(gguf.quantize(weights, gguf_type(format)), gguf_type(format))
    ours = by_gguf(nibblas.quantize(weights, format))
    ratios = np.divide(*(block_errors(weights, wide(v), (1, 32)) for v in (ours, theirs)))
    assert ratios.max() < 1.01  # a weight halfway between two codes may go either way
    assert ratios.mean() < 1


@each_rounding
@each_format
def test_each_weight_takes_the_nearest_value_of_its_grid(rng, format, rounding):
    weights = gaussian(rng, (16, 512))
    q = nibblas.quantize(weights, format, rounding=rounding)
    steps = per_element(wide(q.scales), q.shape, spec(format).block)
    if format in SUB_BLOCKS:
        steps = steps * q.sub_scales.repeat(SUB_BLOCKS[format][0], axis=-1)
    levels = IQ4 if "iq4" in format else np.arange(2 ** spec(format).bits)
    codes = unpacked_codes(q).astype(int)
    least = int(format == "q8_0")  # -128 has no negative, which llama.cpp's kernels take
    assert codes.min() == least
    for other in np.maximum(codes - 1, least), np.minimum(codes + 1, len(levels) - 1):
        neighbours = decode(q) + (levels[other] - levels[codes]) * steps
        assert (abs(decode(q) - weights) <= abs(neighbours - weights) + 1e-6).all()


@each_rounding
@each_format
def test_short_blocks_and_constant_ones(isa, rng, format, rounding):
    step = 8 / 2 ** spec(format).bits
    for columns, dtype in zip([1, 17, 31, 33, 257, 300], FLOATS * 2, strict=True):
        weights = gaussian(rng, (20, columns)).clip(-3, 3).astype(dtype)
        weights[0], weights[1], weights[2, :32], weights[3, :32] = 1.5, -1.5, 0.75, -0.75
        errors = abs(decode(nibblas.quantize(weights, format, rounding=rounding)) - wide(weights))
        assert errors[:2].max() < 0.002
        assert errors[2:4, :32].max() < 0.16
        assert errors.max() < 1.25 * step


# How many times f16's largest value each format holds.
REACHES = {"q4_0": 7, "q4_1": 1, "q5_0": 15, "q5_1": 1, "q8_0": 127, "iq4_nl": 113}
REACHES |= {"q2_k": 15, "q3_k": 3 * 31, "q4_k": 63, "q5_k": 63, "q6_k": 31 * 127}
REACHES |= {"iq4_xs": 113 * 31}


@each_rounding
@each_format
def test_weights_are_held_up_to_the_reach_of_f16_and_then_refused(isa, rng, format, rounding):
    reach = 65504 * REACHES[format]
    weights = (rng.uniform(-1, 1, (64, 256)) * reach).astype(np.float32)
    weights[:32, ::32], weights[16:48, 1::32] = -reach, reach
    values = nibblas.quantize(weights, format, rounding=rounding).dequantize()
    assert abs(values - weights).max() < 3 * reach / 2 ** spec(format).bits
    with pytest.raises(ValueError, match=f"{format} holds at most"):
        nibblas.quantize(weights * 1.01, format, rounding=rounding)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_one_weight_past_the_reach_is_found_beside_infinity_and_nan(isa, dtype):
    for column in range(37):
        weights = np.ones((2, 37), dtype)
        weights[1, column - 1], weights[1, column - 2] = -np.inf, np.nan
        nibblas.quantize(weights, "q4_1")
        weights[1, column] = -(2**17)
        with pytest.raises(ValueError, match="the weights reach 131072, but"):
            nibblas.quantize(weights, "q4_1")


@each_rounding
@each_format
def test_odd_blocks_give_the_same_bytes_on_every_tier(rng, format, rounding):
    weights = (
        gaussian(rng, (54, 300)) * np.float32(2) ** np.arange(-149, 11, 3, dtype="f4")[:, None]
    )
    weights[::3, :48], weights[1::3, 16:64] = 0, weights[1::3, :1]
    weights[::5, 260], weights[1::5, 299], weights[2::5, 270] = np.nan, np.inf, -np.nan
    results = []
    for isa in nibblas.available_isas():
        nibblas.set_isa(isa)
        results.append(nibblas.quantize(weights, format, rounding=rounding))
        assert_same_arrays(results[-1], results[0])
    assert np.isfinite(results[0].dequantize()[:, :256]).all()
