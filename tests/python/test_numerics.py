"""The error bounds, on inputs that have broken other kernels."""

import ml_dtypes
import numpy as np
import pytest
import reference
from reference import BOUNDS, E4M3, decode, spec
from samples import (
    KINDS,
    WITH_ACT_ORDER,
    assert_same_bits,
    check_matmul,
    from_codes,
    gaussian,
    heavy_tailed,
    random_arrays,
    random_weight,
    with_zeros,
)

import nibblas

pytestmark = pytest.mark.usefixtures("isa")
each_kind = pytest.mark.parametrize("format", KINDS)


def check_one_hot(q, precision, height=1.0):
    """Each weight comes out alone, through the kernels for one row, a few and many."""
    decoded = decode(q)
    with np.errstate(over="ignore"):
        expected = (decoded.T * height).astype(np.float32)
    expected[:, np.isnan(decoded).any(axis=1)] = np.nan
    weight, x = nibblas.pack(q), np.eye(q.shape[1], dtype=np.float32) * np.float32(height)
    for rows in [1, 4, 16, len(x)]:
        batches = np.split(x, len(x) // rows)
        y = np.vstack([nibblas.matmul(batch, weight, None, precision) for batch in batches])
        np.testing.assert_allclose(y, expected, rtol=BOUNDS[precision], atol=2.0**-149)


@pytest.mark.parametrize("mixed", [False, True], ids=["a scale per row", "mixed within rows"])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
def test_every_scale_byte_with_every_code(format, mixed, precision):
    bits, element, scale_dtype, (_, block), _ = spec(format)
    codes = np.tile(np.arange(256) % 2**bits, (256, 1))
    if element == E4M3:
        codes[codes & 0x7F == 0x7F] = 0
    scales = (np.arange(256)[:, None] + 37 * mixed * np.arange(256 // block)).astype(np.uint8)
    if mixed:
        scales[np.isnan(reference.wide(scales.view(scale_dtype)))] = 0
    q = from_codes(format, codes, scales=scales)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(q.dequantize(), decode(q).astype(np.float32))
    for height in [1.0, 2.0**-40, 2.0**40]:
        check_one_hot(q, precision, height)


@pytest.mark.parametrize("format", ["uint4-g32", "uint8-g32"])
def test_every_zero_point_with_every_code(format, precision):
    top = 2 ** spec(format).bits
    rows, columns = np.ogrid[:256, :256]
    codes = (columns + columns // 16 * (top == 16) + 0 * rows) % top  # in either nibble
    zeros = (rows + np.arange(8)) % top
    check_one_hot(from_codes(format, codes, scales=0.5, zeros=zeros), precision)


@pytest.mark.parametrize("format", ["uint4-g128", "uint8-channel", "uint4-g32-offset"])
def test_accurate_with_groups_far_from_zero(rng, format):
    bits, *_, zero = spec(format)
    arrays = random_arrays(rng, format, (64, 600))
    zeros = rng.integers(2**bits, size=arrays[zero].shape)
    arrays[zero] = zeros if zero == "zeros" else arrays["scales"] * 50 * zeros
    q, x = nibblas.Quantized(format, (64, 600), **arrays), gaussian(rng, (20, 600))
    reference.product(x, decode(q)).check(nibblas.matmul(x, nibblas.pack(q)), 1e-4)


@pytest.mark.parametrize("format", ["int4-g32", "uint8-g32", "fp8-channel", "fp8-block"])
def test_float_scales_of_any_size(rng, format, precision):
    arrays = random_arrays(rng, format, (256, 128), np.float32)
    exponents = rng.integers(-125, 120, arrays["scales"].shape)
    arrays["scales"] = np.ldexp(arrays["scales"], exponents)
    check_one_hot(nibblas.Quantized(format, (256, 128), **arrays), precision)


@pytest.mark.parametrize(
    "format",
    [
        *["mxfp4", "nvfp4", "int4-g128", "int4-channel", "uint4-g128", "uint4-g128-offset"],
        *["int8-g128", "int8-channel", "uint8-g128", "uint8-channel", "uint8-g128-offset"],
    ],
)
def test_extreme_codes_meet_extreme_activations(format):
    bits, element, _, _, zero = spec(format)
    low, high = (0, 2**bits - 1) if element is None else (15, 7)
    signs = np.array([np.where(np.arange(2048) // run % 2, -1, 1) for run in (1, 2, 4, 16, 2048)])
    signs = np.vstack([signs, -signs])
    codes = np.tile(np.where(signs < 0, low, high), (7, 1))
    arrays = random_arrays(np.random.default_rng(0), format, codes.shape)
    del arrays["codes"]
    arrays["scales"][...] = 0x7E if format == "nvfp4" else arrays["scales"].flat[0]
    if zero == "zeros":
        arrays["zeros"][:30], arrays["zeros"][30:] = low, high
    q = from_codes(format, codes, **arrays)
    for size in [1, 127 / 128, 255 / 256, 1 - 2.0**-16, 1 - 2.0**-24]:
        x = (signs * size).astype(np.float32)
        for batch in [x[4:5], x[9:], x[:3], x, np.tile(x, (12, 1))]:
            check_matmul(batch, q)


@pytest.mark.parametrize(("format", "act_order"), WITH_ACT_ORDER)
def test_heavy_tailed_activations(rng, format, act_order):
    q, x = (
        random_weight(rng, format, (128, 2048), act_order=act_order),
        heavy_tailed(rng, (24, 2048)),
    )
    expected, weight = reference.product(x, decode(q)), nibblas.pack(q)
    expected.check(nibblas.matmul(x, weight), 1e-4)
    expected.check(nibblas.matmul(x, weight, precision="fast"), 2e-2)


@pytest.mark.parametrize("outliers", [1, 4])
@pytest.mark.parametrize(("format", "act_order"), WITH_ACT_ORDER)
def test_outliers_facing_zero_weights(rng, format, act_order, outliers):
    columns = rng.permuted(np.tile(np.arange(32) < outliers, (32, 1)), axis=1).ravel()
    q = with_zeros(rng, format, (64, 1024), columns, act_order)
    decoded, weight = decode(q), nibblas.pack(q)
    assert not decoded[:, columns].any()
    for rows in [1, 5, 110]:
        for size in [10, 30, 100, 1e3, 1e6, 10 ** rng.uniform(0, 6, columns.sum())]:
            x = gaussian(rng, (rows, 1024))
            x[:, columns] = size * rng.choice([-1, 1], (rows, columns.sum()))
            reference.product(x, decoded).check(nibblas.matmul(x, weight), 1e-3)


@pytest.mark.parametrize(("format", "act_order"), WITH_ACT_ORDER)
def test_outliers_facing_real_weights_in_a_cut_shard(rng, format, act_order):
    q = random_weight(rng, format, (64, 700), act_order=act_order)
    x = gaussian(rng, (14, 689))
    x[:, 7::32] *= 10 ** rng.uniform(0, 6, (14, 22))
    y = nibblas.matmul(x, nibblas.pack(q[:, 11:]))
    reference.product(x, decode(q)[:, 11:]).check(y, 1e-3)


@each_kind
def test_fast_loses_at_most_half_a_step_of_the_largest_neighbour(rng, format):
    q, x = random_weight(rng, format, (64, 2048)), gaussian(rng, (9, 2048))
    x[:, 5::400] *= 10 ** rng.uniform(0, 6, (9, 6))
    padded = np.pad(np.abs(x), [(0, 0), (127, 127)])
    neighbours = np.lib.stride_tricks.sliding_window_view(padded, 255, axis=1).max(axis=2)
    y, decoded = nibblas.matmul(x, nibblas.pack(q), precision="fast"), decode(q)
    assert (np.abs(y - x @ decoded.T) <= neighbours @ np.abs(decoded).T / 250).all()


@pytest.mark.parametrize("format", ["uint4-g32-offset", "uint8-g32-offset"])
def test_a_group_whose_width_overflows(format):
    w = np.resize([-3e38, 3e38], (1, 32)).astype(ml_dtypes.bfloat16)
    codes = reference.unpacked_codes(nibblas.quantize(w, format))
    assert codes[0, :2].tolist() == [0, 2 ** spec(format).bits - 1]


@each_kind
def test_activations_of_any_size(rng, format):
    q = random_weight(rng, format, (64, 256))
    sizes = np.float32([0, 1e-36, 1e-20, 1, 1e20, 1e36])[:, None]
    x = gaussian(rng, (6, 256)) * sizes
    x[3, :128] = 0
    check_matmul(x, q)


@each_kind
def test_subnormal_activations(rng, format, precision):
    q = random_weight(rng, format, (64, 256))
    x = (rng.uniform(-1, 1, (2, 256)) * [[1e-38], [1.4e-45]]).astype(np.float32)
    y = nibblas.matmul(x, nibblas.pack(q), None, precision)
    expected = reference.product(x, decode(q)).rows
    np.testing.assert_allclose(y[0], expected[0], atol=5e-38 * BOUNDS[precision], rtol=0)
    assert np.abs(y[1]).max() < 1e-43


@each_kind
@pytest.mark.parametrize("maximum", [0, 1e-45, 1e-38])
def test_tiny_weights(rng, format, maximum, precision):
    weights = (rng.uniform(-1, 1, (64, 256)) * maximum).astype(np.float32)
    q, x = nibblas.quantize(weights, format), gaussian(rng, (3, 256))
    y = nibblas.matmul(x, nibblas.pack(q), None, precision)
    assert np.abs(y).max() <= 100 * maximum
    if (format, precision) == ("bf16", "fast"):
        return  # bfloat16 dot instructions read subnormal weights as zero
    x *= 1e30
    y = nibblas.matmul(x, nibblas.pack(q), None, precision)
    reference.product(x, decode(q)).check(y, BOUNDS[precision])


@each_kind
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_or_infinity_spoils_its_own_row_only(rng, format, value, precision):
    weight = nibblas.pack(random_weight(rng, format, (40, 203)))
    for rows, dtype in zip([2, 9, 130], reference.FLOATS, strict=True):
        x = gaussian(rng, (rows, 203), dtype)
        clean = nibblas.matmul(x, weight, None, precision)
        x[1, rng.integers(190, 203)] = value
        y = nibblas.matmul(x, weight, None, precision)
        assert np.isnan(y[1].astype(np.float32)).all()
        assert_same_bits(np.delete(y, 1, axis=0), np.delete(clean, 1, axis=0))


@pytest.mark.parametrize(
    ("format", "plane", "nan"),
    [
        ("mxfp4", "scales", 0xFF),
        ("nvfp4", "scales", 0x7F),
        ("int4-g32", "scales", np.nan),
        ("uint4-g32-offset", "offsets", np.nan),
        ("mxfp8", "codes", 0xFF),
        ("fp8-block", "codes", 0x7F),
        ("bf16", "codes", 0xFF),
    ],
)
def test_a_nan_weight_spoils_its_own_output_only(rng, format, plane, nan, precision):
    arrays = random_arrays(rng, format, (40, 256))
    arrays[plane][21, 2:4] = nan
    weight = nibblas.pack(nibblas.Quantized(format, (40, 256), **arrays))
    for rows in [1, 7, 130]:
        y = nibblas.matmul(gaussian(rng, (rows, 256)), weight, None, precision)
        assert (np.isnan(y) == (np.arange(40) == 21)).all()
