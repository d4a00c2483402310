"""Finite weights give finite values near them, or an error."""

import numpy as np
import pytest
from reference import BF16, decode, spec, wide
from samples import FORMATS

import nibblas

pytestmark = pytest.mark.usefixtures("isa")
SCALED = [f for f in FORMATS if spec(f).block and spec(f).scale != np.float16]
FLOAT_SCALED = [format for format in SCALED if spec(format).scale is None]
LARGEST = {np.dtype(np.float32): float(np.finfo(np.float32).max), BF16: 255 * 2.0**120}


def rows_up_to(rng, largest, dtype):
    """Rows that end at either sign or both, within a binade of `largest`."""
    tops = largest * np.r_[np.ones(12), rng.uniform(0.5, 1, 116)][:, None]
    rows = rng.uniform(-1, 1, (128, 128))
    rows[0::4], rows[1::4] = abs(rows[0::4]), -abs(rows[1::4])
    rows[:, 3::16] = np.sign(rows[:, 3::16])
    rows[3::4] = rows[3::4].clip(-1, 0.9)
    return (rows * tops).astype(dtype)


def check_near(q, weights, rounding):
    assert np.isfinite(q.dequantize()).all()
    error = abs(decode(q) - wide(weights)) / abs(wide(weights)).max()
    is_integer = spec(q.format).element is None
    widest = 1.2 if q.format == "nf4" else 1.1  # whose steps are uneven
    steps = 3 if rounding == "search" else widest
    bound = {4: 0.26, 8: 0.13}[spec(q.format).bits]
    assert error.max() <= (2 * steps / 2 ** spec(q.format).bits + 2**-7 if is_integer else bound)


@pytest.mark.parametrize("rounding", ["default", "search"])
@pytest.mark.parametrize("format", SCALED)
def test_the_largest_floats(rng, format, rounding):
    for dtype, largest in LARGEST.items():
        weights = rows_up_to(rng, largest, dtype)
        for scale_dtype in LARGEST if format in FLOAT_SCALED else [None]:
            q = nibblas.quantize(weights, format, rounding=rounding, scale_dtype=scale_dtype)
            check_near(q, weights, rounding)


@pytest.mark.parametrize("rounding", ["floor", "rceil", "even", "ceil"])
def test_mxfp8_under_every_rule(rng, rounding):
    weights = rows_up_to(rng, LARGEST[np.dtype(np.float32)], np.float32)
    check_near(nibblas.quantize(weights, "mxfp8", rounding=rounding), weights, rounding)


@pytest.mark.parametrize("rounding", ["default", "search"])
def test_nvfp4_under_a_given_global_scale(rng, rounding):
    weights = rows_up_to(rng, LARGEST[np.dtype(np.float32)], np.float32)
    for global_scale in 2e35, 7e36, 3e38:
        q = nibblas.quantize(weights, "nvfp4", rounding=rounding, global_scale=global_scale)
        check_near(q, weights, rounding)


@pytest.mark.parametrize("format", FLOAT_SCALED)
def test_f16_scales_hold_the_weights_or_refuse_them(rng, format):
    refused = []
    for largest in 6e4, 7e4, 4.5e5, 5e5, 8e6, 9e6, 2.9e7, 3e7, 1e30:
        weights = rows_up_to(rng, largest, np.float32)
        try:
            check_near(nibblas.quantize(weights, format, scale_dtype=np.float16), weights, None)
        except ValueError as error:
            refused.append(str(error))
    assert 2 <= len(refused) < 9
    assert "1e+30" in refused[-1]
    assert all("f16 scales" in message for message in refused)


@pytest.mark.parametrize(
    ("format", "fits", "too_large"), [("f16", 65519, 65520), ("bf16", 3.39e38, 3.4e38)]
)
def test_16_bit_floats_refuse_what_would_be_infinite(format, fits, too_large):
    weights = np.array([[1, np.inf, np.nan, -fits]], np.float32)
    assert np.isfinite(nibblas.quantize(weights, format).dequantize()[0]).tolist() == [1, 0, 0, 1]
    weights[0, 0] = -too_large
    with pytest.raises(ValueError, match="at most"):
        nibblas.quantize(weights, format)
