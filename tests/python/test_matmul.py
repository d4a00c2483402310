"""The dense product, in every shape."""

import numpy as np
import pytest
import reference
from reference import BF16, FLOATS, decode
from samples import (
    FORMATS,
    INTEGER_KINDS,
    KINDS,
    assert_same_bits,
    check_matmul,
    gaussian,
    random_arrays,
    random_weight,
    shuffled_groups,
)

import nibblas

pytestmark = pytest.mark.usefixtures("isa")

ODD_SHAPES = [(200, 288), (256, 208), (200, 208), (4640, 512)]
ALIGNED_SHAPES = [(64, 128), (128, 64), (256, 256)]


@pytest.mark.parametrize("format", FORMATS)
def test_quantize_pack_multiply(rng, format):
    weights, x = gaussian(rng, (96, 400), BF16), gaussian(rng, (5, 400))
    q = nibblas.quantize(weights, format)
    check_matmul(x, q)
    tolerances = {2: 0.4, 3: 0.2, 4: 0.15, 5: 0.06, 6: 0.03, 8: 0.04, 16: 1e-3, 32: 1e-3}
    tolerance = tolerances[reference.spec(format).bits]
    reference.product(x, reference.wide(weights)).check(
        nibblas.matmul(x, nibblas.pack(q)), tolerance
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 40])
def test_mxfp4_with_and_without_bias(rng, rows, dtype):
    q, x = random_weight(rng, "mxfp4", (131, 1056)), gaussian(rng, (rows, 1056), dtype)
    check_matmul(x, q)
    check_matmul(x, q, gaussian(rng, 131, dtype))


@pytest.mark.parametrize(
    ("format", "shapes"),
    [
        ("fp8-tensor", ODD_SHAPES),
        ("nvfp4", ODD_SHAPES),
        ("int4-channel", ODD_SHAPES),
        ("int4-g128", ODD_SHAPES),
        ("fp8-block", [(200, 512), (4640, 512)]),
        ("uint4-g128", [(200, 512), (4640, 512)]),
        ("mxfp8", [(200, 288), (4640, 512)]),
    ],
)
def test_shapes_that_marlin_pads(rng, format, shapes):
    for rows, columns in shapes + ALIGNED_SHAPES:
        q = random_weight(rng, format, (rows, columns))
        decoded = decode(q)
        check_matmul(gaussian(rng, (8, columns), BF16), q, None, decoded)
        bias = gaussian(rng, rows, np.float16)
        check_matmul(gaussian(rng, (8, columns), np.float16), q, bias, decoded)


@pytest.mark.parametrize("format", KINDS)
def test_every_tail(rng, format):
    for columns in [1, 16, 48, 288, 528, 1040]:
        whole = random_weight(rng, format, (130, columns))
        x, bias = gaussian(rng, (3, columns)), gaussian(rng, 130)
        check_matmul(x, whole, bias)
        expected = nibblas.matmul(x, nibblas.pack(whole), bias)
        for rows in range(1, 130):
            canvas = np.full((5, rows + 2), np.nan, np.float32)
            nibblas.matmul(x, nibblas.pack(whole[:rows]), bias[:rows], out=canvas[1:-1, 1:-1])
            assert_same_bits(canvas[1:-1, 1:-1], expected[:, :rows])
            assert np.isnan(canvas).sum() == canvas.size - 3 * rows


@pytest.mark.parametrize("format", KINDS)
def test_many_rows(rng, format):
    q = random_weight(rng, format, (70, 601))
    for rows in [13, 97, 130, 1100]:
        check_matmul(gaussian(rng, (rows, 601)), q, gaussian(rng, 70))


@pytest.mark.parametrize("columns", [208, 7392, 10944])
@pytest.mark.parametrize("format", ["int4-g128", "uint4-g128", "uint8-g128-offset", "fp8-block"])
def test_short_last_group(rng, format, columns):
    q = random_weight(rng, format, (64, columns))
    for rows in [1, 30]:
        check_matmul(gaussian(rng, (rows, columns)), q)


@pytest.mark.parametrize("group", [16, 48, 80, 144, 256, 4096])
@pytest.mark.parametrize("name", ["int4-g{}", "uint4-g{}-offset", "uint8-g{}"])
def test_any_group_size_and_scale_dtype(rng, name, group):
    for rows, scale_dtype in zip([1, 7, 120], FLOATS, strict=True):
        q = random_weight(rng, name.format(group), (64, 1000), scale_dtype)
        check_matmul(gaussian(rng, (rows, 1000)), q)


@pytest.mark.parametrize("format", [format for format in INTEGER_KINDS if "-g" in format])
def test_act_order_with_uneven_and_empty_groups(rng, format):
    arrays = random_arrays(rng, format, (70, 700))
    groups = arrays["scales"].shape[1]
    lopsided = np.where(rng.random(700) < 0.8, groups - 1, rng.integers(1, groups, 700))
    for g_idx in [shuffled_groups(rng, format, (700,)), lopsided, np.zeros(700, int)]:
        q = nibblas.Quantized(format, (70, 700), g_idx=g_idx, **arrays)
        for rows in [1, 6, 110]:
            check_matmul(gaussian(rng, (rows, 700)), q)


@pytest.mark.parametrize("format", KINDS)
def test_concatenated_projections_keep_their_own_scales(rng, format, precision):
    parts = [random_weight(rng, format, (rows, 200)) for rows in (130, 7, 33)]
    x = gaussian(rng, (5, 200))
    check_matmul(x, parts, decoded=np.concatenate([decode(part) for part in parts]))
    apart = [nibblas.matmul(x, nibblas.pack(part), None, precision) for part in parts]
    assert_same_bits(nibblas.matmul(x, nibblas.pack(parts), None, precision), np.hstack(apart))


@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_weight_is_at_most_5_percent_larger(format):
    for shape in [(2880, 2880), (2048, 768)]:
        q = nibblas.quantize(np.ones(shape, BF16), format)
        assert 0.8 * q.nbytes <= nibblas.pack(q).nbytes <= 1.05 * q.nbytes
