"""`accurate` beside any number of outliers that face zero weights."""

import numpy as np
import pytest
import reference
from reference import decode
from samples import (
    WITH_ACT_ORDER,
    assert_same_bits,
    gaussian,
    heavy_tailed,
    random_routing,
    random_weight,
    with_zeros,
)

import nibblas

each_case = pytest.mark.parametrize(("format", "act_order"), WITH_ACT_ORDER)
some_formats = pytest.mark.parametrize("format", ["mxfp4", "int4-g32", "uint8-g64-offset"])


def patterns(rng, inputs):
    """Sets of columns: some of one run or of every run, whole runs, nearly all, and at random."""
    k = np.arange(inputs)
    yield from (k < count for count in (5, 31, 32, 64, 200))
    yield from (k % 32 < count for count in (1, 4, 5, 16, 31))
    yield from (k // 32 % 2 == 0, k % 64 > 0, k != 77)
    yield from (rng.permutation(k) < share * inputs for share in (0.1, 0.5, 0.9))


def rows_with_outliers(rng, columns):
    """A row for each size of outlier and each mixture of sizes, and one without outliers."""
    count = columns.sum()
    sizes = [1, 10, 30, 100, 300, 1e3, 1e4, 1e6, 1e12]
    sizes += [10 ** rng.uniform(0, 6, count), rng.choice([1e2, 1e4, 1e6], count)]
    sizes += [size * gaussian(rng, count) for size in (50, 300, 1e6)]
    x = gaussian(rng, (len(sizes), len(columns)))
    x[::3] = heavy_tailed(rng, x[::3].shape)
    for row, size in zip(x, sizes, strict=True):
        row[columns] = size * rng.choice([-1, 1], count)
    return x


@each_case
def test_any_pattern_and_size(rng, format, act_order):
    for columns in patterns(rng, 512):
        q = with_zeros(rng, format, (int(rng.integers(64, 150)), 512), columns, act_order)
        x, decoded = rows_with_outliers(rng, columns), decode(q)
        assert not decoded[:, columns].any()
        reference.product(x, decoded).check(nibblas.matmul(x, nibblas.pack(q)), 1e-3)


@each_case
def test_the_same_bits_in_any_batch_on_any_tier(rng, format, act_order):
    columns = rng.random(555) < 0.4
    whole = with_zeros(rng, format, (75, 555), columns, act_order)
    q, x, bias = whole[:, 3:], rows_with_outliers(rng, columns[3:]), gaussian(rng, 75)
    alone = np.stack([nibblas.matmul(row, nibblas.pack(q), bias) for row in x])
    reference.product(x, decode(whole)[:, 3:], bias).check(alone, 1e-3)
    for isa in nibblas.available_isas():
        nibblas.set_isa(isa)
        for threads, rows in (1, 1), (1, 5), (2, 12), (3, 130):
            nibblas.set_threads(threads)
            picks = rng.integers(len(x), size=rows)
            assert_same_bits(nibblas.matmul(x[picks], nibblas.pack(q), bias), alone[picks])


@some_formats
@pytest.mark.parametrize("size", [1e-32, 1e24])
def test_rows_near_either_end_of_the_range(isa, rng, format, size):
    columns = np.arange(256) % 32 < 9
    q = with_zeros(rng, format, (64, 256), columns)
    x = rows_with_outliers(rng, columns) * np.float32(size)
    reference.product(x, decode(q)).check(nibblas.matmul(x, nibblas.pack(q)), 1e-3)


@pytest.mark.parametrize("format", ["int4-g32", "uint4-g128", "nvfp4"])
def test_weights_that_are_small_rather_than_zero(rng, format):
    columns = np.arange(512) % 64 < 16
    weights = gaussian(rng, (96, 512)) * np.where(columns, np.float32(1e-4), np.float32(1))
    q, x = nibblas.quantize(weights, format), rows_with_outliers(rng, columns)
    reference.product(x, decode(q)).check(nibblas.matmul(x, nibblas.pack(q)), 1e-3)


@some_formats
def test_parts_and_shards_keep_the_bits(rng, format):
    columns = np.arange(256) % 32 < 9
    q, x = with_zeros(rng, format, (200, 256), columns), np.tile(gaussian(rng, 256), (2, 1))
    x[1, columns] *= 1e6
    parts = [q[:7], q[7:120], q[120:]]
    whole = nibblas.matmul(x, nibblas.pack(q))
    assert_same_bits(nibblas.matmul(x, nibblas.pack(parts)), whole)
    assert_same_bits(np.hstack([nibblas.matmul(x, nibblas.pack(part)) for part in parts]), whole)


@some_formats
def test_ordinary_rows_stay_in_integers(rng, format):
    """Integers lose what is under half a step, and f32 would not."""
    q = with_zeros(rng, format, (64, 256), np.arange(256) % 32 < 9)
    x = np.round(gaussian(rng, (9, 256)))
    nudged = np.where(x == 0, np.float32(1e-5), x)
    assert_same_bits(nibblas.matmul(nudged, nibblas.pack(q)), nibblas.matmul(x, nibblas.pack(q)))


@each_case
def test_experts_and_both_products_of_a_layer(rng, format, act_order):
    columns, inner = rng.random(256) < 0.3, rng.random(96) < 0.3
    gate_up = with_zeros(rng, format, (3, 192, 256), columns, act_order)
    down = with_zeros(rng, format, (3, 256, 96), inner, act_order)
    x = rows_with_outliers(rng, columns)
    ids, weights = random_routing(rng, len(x), 3, 2)
    slots = nibblas.matmul_experts(x, nibblas.pack(gate_up), ids)
    reference.expert_product(x, decode(gate_up), ids).check(slots, 1e-3)

    bias = np.tile(inner * np.float32(1e3), (3, 2))  # makes outliers for `down`
    y = nibblas.moe(x, nibblas.pack(gate_up), nibblas.pack(down), ids, weights, gate_up_bias=bias)
    reference.moe(x, decode(gate_up), decode(down), ids, weights, gate_up_bias=bias).check(y, 3e-3)


@some_formats
@pytest.mark.parametrize("interleaved", [False, True])
def test_outliers_that_only_the_gate_ignores(rng, format, interleaved):
    columns, outputs = np.arange(256) % 32 < 9, np.arange(192)[:, None]
    gates = outputs % 2 == 0 if interleaved else outputs < 96
    gate_up = with_zeros(rng, format, (2, 192, 256), gates & columns)
    down, x = random_weight(rng, format, (2, 256, 96)), rows_with_outliers(rng, columns)
    routing = random_routing(rng, len(x), 2, 2)
    y = nibblas.moe(x, nibblas.pack(gate_up), nibblas.pack(down), *routing, interleaved=interleaved)
    reference.moe(x, decode(gate_up), decode(down), *routing, "silu", interleaved).check(y, 3e-3)
