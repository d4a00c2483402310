"""Quantizers other than MXFP4's, what all of them promise, and dequantizing."""

import numpy as np
import producers
import pytest
from producers import MX_RULES, block_errors
from reference import BF16, E4M3, FLOATS, GGUF_FORMATS, SPECS, decode, spec, unpacked_codes, wide
from samples import (
    FORMATS,
    KINDS,
    assert_same_arrays,
    assert_same_bits,
    gaussian,
    heavy_tailed,
    random_weight,
)

import nibblas

EVERY_FORMAT = sorted({*FORMATS, *KINDS, *SPECS, "bnb-fp4-g48"})
SCALED = [format for format in EVERY_FORMAT if spec(format).block]
each_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
each_rounding = pytest.mark.parametrize("rounding", [None, "search"])


def varied(rng, shape, dtype=np.float32):
    """Rows of different sizes, the first all positive and the second all negative."""
    weights = gaussian(rng, shape) * 2 ** rng.uniform(-5, 3, (*shape[:-1], 1))
    weights[..., 0, :] = np.abs(weights[..., 0, :]) + 1
    weights[..., 1, :] = -np.abs(weights[..., 1, :]) - 1
    return weights.astype(np.float32).astype(dtype)


@each_dtype
@pytest.mark.parametrize("group", ["g16", "g48", "g128", "channel"])
@pytest.mark.parametrize("element", ["int4", "uint4", "int8", "uint8"])
def test_integers_follow_vllm(isa, rng, element, group, dtype):
    format = f"{element}-{group}"
    weights = varied(rng, (2, 19, 331), dtype)
    for scale_dtype in [None, *FLOATS]:
        q = nibblas.quantize(weights, format, scale_dtype=scale_dtype)
        expected_dtype = dtype if scale_dtype is None else scale_dtype
        codes, scales, zeros = producers.vllm_integers(weights, format, expected_dtype)
        assert_same_bits(q.scales, scales)
        assert_same_bits(unpacked_codes(q), codes)
        if element.startswith("u"):
            assert_same_bits(q.zeros, zeros)


@pytest.mark.parametrize("format", ["uint4-g32-offset", "uint8-g64-offset", "uint4-channel-offset"])
def test_offsets_span_each_group(isa, rng, format):
    bits, _, _, block, _ = spec(format)
    weights = varied(rng, (21, 203))
    q = nibblas.quantize(weights, format)
    low, high = (producers.per_block(end, weights, block) for end in (np.minimum, np.maximum))
    assert_same_bits(q.offsets, low)
    assert_same_bits(q.scales, (high - low) / (2**bits - 1))
    steps = producers.per_element(q.scales, q.shape, block)
    assert (np.abs(decode(q) - weights) <= 0.501 * steps).all()


@each_dtype
@pytest.mark.parametrize("format", ["fp8-tensor", "fp8-channel", "fp8-block"])
def test_fp8_follows_modelopt(isa, rng, format, dtype):
    weights = varied(rng, (2, 200, 333), dtype)
    for scale_dtype in [None, BF16]:
        q = nibblas.quantize(weights, format, scale_dtype=scale_dtype)
        codes, scales = producers.modelopt_fp8(weights, format, scale_dtype or np.float32)
        assert_same_bits(q.scales, scales)
        assert_same_bits(q.codes, codes)


def with_neighbours(values):
    """Ascending float32 values, the ties between them, and the floats on each side of those."""
    ties = (values[:-1] / 2 + values[1:] / 2).astype(np.float32)
    points = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    return np.stack([points, -points])


def test_e4m3_rounds_as_ml_dtypes_does(isa):
    weights = with_neighbours(np.arange(0x7F, dtype=np.uint8).view(E4M3).astype(np.float32))
    q = nibblas.quantize(weights, "fp8-tensor")
    assert q.scales.item() == 1
    assert_same_bits(q.codes.view(E4M3), weights.astype(E4M3))


@pytest.mark.parametrize(("format", "infinity"), [("f16", 0x7C00), ("bf16", 0x7F80)])
def test_16_bit_floats_round_as_numpy_does(isa, format, infinity):
    dtype = spec(format).element
    weights = with_neighbours(np.arange(infinity, dtype=np.uint16).view(dtype).astype(np.float32))
    q = nibblas.quantize(weights, format)
    assert_same_bits(q.codes.view(dtype), weights.astype(dtype))
    assert_same_bits(q.dequantize(), weights.astype(dtype).astype(np.float32))


@each_rounding
@pytest.mark.parametrize("shortfall", [1.01, 2, 1000])
def test_nvfp4_saturates_under_too_small_a_global_scale(isa, rng, shortfall, rounding):
    weights = gaussian(rng, (64, 256))
    global_scale = np.float32(np.abs(weights).max() / 2688 / shortfall)
    q = nibblas.quantize(weights, "nvfp4", global_scale=global_scale, rounding=rounding)
    assert q.global_scale == global_scale
    assert q.scales.max() == 0x7E


def test_each_expert_has_its_own_global_scale(isa, rng):
    weights = gaussian(rng, (3, 9, 48)) * np.float32([1, 100, 0])[:, None, None]
    q = nibblas.quantize(weights, "nvfp4")
    assert q.global_scale.tolist() == [*np.abs(weights[:2]).max(axis=(1, 2)) / 2688, 1]
    for expert in range(3):
        assert_same_arrays(q[expert], nibblas.quantize(weights[expert], "nvfp4"))
    given = nibblas.quantize(weights, "nvfp4", global_scale=[0.5, 1, 2])
    assert_same_arrays(given[2], nibblas.quantize(weights[2], "nvfp4", global_scale=2))


@each_rounding
@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_zeros_stay_zeros_and_tiny_weights_stay_finite(isa, rng, format, rounding):
    if rounding and not spec(format).block:
        rounding = None
    for scale_dtype in [None, np.float16] if "-" in format else [None]:
        for maximum in [0, 1e-45, 1e-38, 1e-7, 1]:
            weights = (rng.uniform(-1, 1, (4, 256)) * maximum).astype(np.float32)
            weights[0], weights[1, :128] = 0, 0
            q = nibblas.quantize(weights, format, rounding=rounding, scale_dtype=scale_dtype)
            values = q.dequantize()
            assert np.abs(values).max() <= 2 * maximum + 1e-44
            assert not values[0].any()
            if not format.endswith("channel-offset"):  # where 0 shares a range that it is not on
                assert not values[1, :128].any()


@each_rounding
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("format", SCALED)
def test_nan_or_infinity_makes_its_block_nan(isa, rng, format, value, rounding):
    weights = gaussian(rng, (130, 256))
    weights[3, 200] = value
    block = spec(format).block
    spoiled = producers.per_block(np.logical_or, ~np.isfinite(weights), block)
    values = nibblas.quantize(weights, format, rounding=rounding).dequantize()
    assert (np.isnan(values) == producers.per_element(spoiled, weights.shape, block)).all()


@each_rounding
@pytest.mark.parametrize("format", SCALED)
def test_bytes_depend_on_neither_tier_nor_threads(rng, format, rounding):
    # GGUF's formats try many grids, which is slow on the portable tier.
    for dtype in [BF16] if format in GGUF_FORMATS else FLOATS:
        weights = varied(rng, (2, 150, 331), dtype)
        results = []
        for threads, isa in enumerate(nibblas.available_isas() * 2, start=1):
            nibblas.set_isa(isa)
            nibblas.set_threads(threads)
            results.append(nibblas.quantize(weights, format, rounding=rounding))
            assert_same_arrays(results[-1], results[0])


@pytest.mark.parametrize(
    ("format", "gain"), [("nvfp4", 0.25), ("mxfp4", 0.06), ("int4-g128", 0.15)]
)
def test_search_cuts_the_squared_error_of_gaussian_weights(isa, rng, format, gain):
    weights = gaussian(rng, (512, 1024))
    plain, searched = (
        np.sum((decode(nibblas.quantize(weights, format, rounding=rounding)) - weights) ** 2)
        for rounding in (None, "search")
    )
    assert searched <= (1 - gain) * plain


@pytest.mark.parametrize("format", ["int4-g64", "uint4-g128", "uint4-g64-offset"])
def test_searching_integer_grids_hardly_shrinks_the_weights(rng, format):
    weights = gaussian(rng, (512, 1024)).astype(float)
    misses = decode(nibblas.quantize(weights.astype("f4"), format, rounding="search")) - weights
    # At the least squared error alone, these two sums would be about equal.
    assert -np.sum(misses * weights) < 0.5 * np.sum(misses**2)


def test_searching_integer_grids_spares_outliers(rng):
    weights = gaussian(rng, (1024, 128))
    step = weights.std()
    weights[:, 0] = 7 * step
    decoded = decode(nibblas.quantize(weights, "int4-g128", rounding="search"))
    assert abs(decoded[:, 0] - weights[:, 0]).mean() < 0.005 * step


def test_fp8_search_counts_the_error_of_subnormals(rng):
    # Several scales hold the one large weight exactly, so only the subnormals tell them apart.
    weights = rng.uniform(0, 2**-7, (256, 64)).astype("f4")
    weights[:, 0] = 448 * (1 + rng.integers(0, 2**10, 256) / 2**10)
    plain, searched = (
        np.sum(
            (decode(nibblas.quantize(weights, "fp8-channel", rounding=rounding)) - weights) ** 2, 1
        )
        for rounding in (None, "search")
    )
    assert (searched <= plain * (1 + 1e-5)).all()


@each_dtype
@pytest.mark.parametrize("format", SCALED)
def test_search_is_never_worse_on_any_block(rng, format, dtype):
    shape = (48, 523)
    families = [varied(rng, shape), heavy_tailed(rng, shape), rng.integers(-8, 8, shape) / 4]
    weights = np.concatenate(families).astype(dtype)

    def errors(rounding):
        q = nibblas.quantize(weights, format, rounding=rounding)
        return block_errors(weights, decode(q), spec(format).block)

    searched = errors("search")
    for rule in MX_RULES if format.startswith("mx") else [None]:
        assert (searched <= errors(rule) * (1 + 1e-5)).all()  # the search sums in float32


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_dequantize_rounds_the_exact_values(isa, rng, format):
    for shape, scale_dtype in zip([(1, 1), (131, 333), (3, 5, 160)], FLOATS, strict=True):
        for act_order in [False, True] if "int" in format and "-g" in format else [False]:
            q = random_weight(rng, format, shape, scale_dtype, act_order)
            values = q.dequantize()
            assert values.dtype == np.float32
            np.testing.assert_allclose(wide(values), decode(q), rtol=2**-23)
            for dtype in FLOATS:
                assert_same_bits(q.dequantize(out_dtype=dtype), values.astype(dtype))
