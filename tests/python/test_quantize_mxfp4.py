"""The MXFP4 quantizer writes the bytes of AITER's reference."""

import zlib

import numpy as np
import pytest
from producers import MX_RULES, aiter_mxfp4
from reference import BF16, FLOATS, decode, unpacked_codes
from samples import assert_same_arrays, assert_same_bits, gaussian

import nibblas

pytestmark = pytest.mark.usefixtures("isa")
each_rule = pytest.mark.parametrize("rule", MX_RULES)
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def check(weights, rule):
    q = nibblas.quantize(weights, "mxfp4", rounding=rule)
    codes, scales = aiter_mxfp4(weights, rule)
    assert_same_bits(q.scales, scales)
    assert_same_bits(unpacked_codes(q), codes)


@each_dtype
@pytest.mark.parametrize(
    ("rule", "codes_crc", "scales_crc"),
    [
        ("floor", 0x30FE4DAC, 0xE34DA898),
        ("rceil", 0x90690C3D, 0x9B51A11E),
        ("even", 0x984B6AB1, 0xB16075FF),
        ("ceil", 0x73F99B82, 0xC86ADD41),
    ],
)
def test_checksums_of_aiters_output(rule, codes_crc, scales_crc, dtype):
    index = np.arange(32 * 256)
    pattern, block = (index * 2654435761 % 2**32) >> 24, index // 32
    weights = (pattern - 128) * (9 + block % 8) // 16 * 2.0 ** (block % 7 - 6)
    q = nibblas.quantize(weights.reshape(32, 256).astype(dtype), "mxfp4", rounding=rule)
    assert (zlib.crc32(q.codes), zlib.crc32(q.scales)) == (codes_crc, scales_crc)


@pytest.mark.parametrize(
    ("amax", "bytes_by_rule"),
    [
        (0, [0, 1, 0, 1]),
        (2.0**-149, [0, 0, 0, 0]),
        (2.0**-148, [0, 0, 0, 0]),
        (3 * 2.0**-149, [0, 0, 0, 1]),
        (2.0**-147, [0, 1, 0, 1]),
        (2.0**-133, [0, 1, 0, 1]),
        (2.0**-125, [0, 1, 0, 1]),
        (1e-10, [91, 92, 91, 92]),
        (1, [125, 125, 125, 125]),
        (3, [126, 126, 126, 127]),
        (6, [127, 127, 127, 128]),
        (6.5, [127, 128, 127, 128]),
        (7, [127, 128, 128, 128]),
        (65504, [140, 141, 141, 141]),
        (3.3895e38, [252, 253, 254, 253]),
    ],
)
def test_known_scale_bytes(amax, bytes_by_rule):
    weights = np.full((1, 32), amax, np.float32)
    scales = [nibblas.quantize(weights, "mxfp4", rounding=rule).scales.item() for rule in MX_RULES]
    assert scales == bytes_by_rule


@each_rule
@each_dtype
def test_small_and_ragged_shapes(rng, rule, dtype):
    for shape in [(1, 32), (3, 128), (125, 64), (5, 1), (7, 47), (3, 9, 100)]:
        check(gaussian(rng, shape, dtype), rule)


@pytest.mark.parametrize(
    ("shape", "rule", "dtype"),
    [
        ((4096, 128), "floor", np.float32),
        ((4096, 256), "even", np.float16),
        ((4096, 1024), "rceil", BF16),
        ((4097, 256), "ceil", BF16),
    ],
)
def test_large_shapes(rng, shape, rule, dtype):
    check(gaussian(rng, shape, dtype), rule)


@each_rule
@each_dtype
def test_constants(rule, dtype):
    for value in [0, -0.0, 1e4, 1e-10, -3]:
        check(np.full((4, 64), value, dtype), rule)


@each_rule
@pytest.mark.parametrize(("dtype", "infinity"), [(np.float16, 0x7C00), (BF16, 0x7F80)])
def test_every_16_bit_value_as_a_blocks_maximum(rng, rule, dtype, infinity):
    maxima = np.arange(infinity)
    bits = np.maximum(maxima[:, None] - rng.integers(infinity // 24, size=(infinity, 32)), 0)
    bits[maxima, maxima % 32] = maxima
    bits |= rng.integers(2, size=bits.shape) << 15
    check(bits.astype(np.uint16).view(dtype), rule)


@each_rule
def test_float32_maxima_beside_each_threshold(rng, rule):
    mantissas = [*range(8), 0x3FFFFF, 0x400000, 0x400001, 0x5FFFFF, 0x600000, 0x7FFFFF]
    maxima = (np.arange(255)[:, None] << 23 | mantissas).astype(np.uint32).view(np.float32)
    fractions = rng.uniform(-1, 1, (maxima.size, 32)).astype(np.float32)
    fractions[:, 5] = 1
    check(maxima.reshape(-1, 1) * fractions, rule)


@each_dtype
def test_ties_go_to_even(dtype):
    weights = np.zeros((2, 32))
    weights[:, :8] = np.outer([1, -1], [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    q = nibblas.quantize(weights.astype(dtype), "mxfp4")
    assert (q.scales == 127).all()
    assert (q.dequantize()[:, :8] == np.outer([1, -1], [0, 1, 1, 2, 2, 4, 4, 6])).all()


def test_the_default_is_rceil_and_aiters_modes_name_the_rules(rng):
    weights = gaussian(rng, (16, 256))
    by_name = [nibblas.quantize(weights, "mxfp4", rounding=rule) for rule in MX_RULES]
    assert len({q.scales.tobytes() for q in by_name}) == 4
    assert_same_arrays(nibblas.quantize(weights, "mxfp4"), by_name[1])
    assert_same_arrays(nibblas.quantize(weights, "mxfp4", rounding="default"), by_name[1])
    for mode, expected in enumerate(by_name):
        assert_same_arrays(nibblas.quantize(weights, "mxfp4", rounding=mode), expected)


@pytest.mark.parametrize("rule", [*MX_RULES, "search"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_a_block_with_nan_or_infinity_gets_byte_255(format, rule):
    weights = np.ones((3, 64), np.float32)
    weights[:, 40] = [np.nan, np.inf, -np.inf]
    q = nibblas.quantize(weights, format, rounding=rule)
    assert (q.scales[:, 1] == 255).all()
    assert np.isnan(q.dequantize()[:, 32:]).all()
    assert (decode(q)[:, :32] == 1).all()
