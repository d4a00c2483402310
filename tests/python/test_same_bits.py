"""A row's bits depend on neither the batch nor the threads, nor, in `accurate`, on the tier."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from samples import (
    KINDS,
    arrays_of,
    assert_same_bits,
    gaussian,
    heavy_tailed,
    random_routing,
    random_weight,
)

import nibblas

CASES = pytest.mark.parametrize(
    ("format", "act_order"), [(format, False) for format in KINDS] + [("uint4-g32", True)]
)
THREADS = [1, 2, 3, 7]


def mixed_rows(rng, rows, columns):
    """Heavy tails and some outliers, with every third row 1e4 times larger."""
    x = heavy_tailed(rng, (rows, columns))
    x[rng.random(x.shape) < 0.002] *= 3000
    x[::3] *= 1e4
    return x


@CASES
def test_a_row_at_each_position_of_each_batch(isa, rng, format, act_order, precision):
    weight = nibblas.pack(random_weight(rng, format, (75, 555), act_order=act_order))
    x, bias = mixed_rows(rng, 17, 555), gaussian(rng, 75)
    alone = np.stack([nibblas.matmul(row, weight, bias, precision) for row in x])
    for threads in THREADS:
        nibblas.set_threads(threads)
        for rows in [*range(1, 18), 64, 257]:
            picks = (np.arange(rows) + threads) % 17
            assert_same_bits(nibblas.matmul(x[picks], weight, bias, precision), alone[picks])


@pytest.mark.parametrize("format", ["mxfp4", "uint4-g128", "fp8-block"])
def test_work_that_is_split_between_threads(isa, rng, format, precision):
    weight, x = nibblas.pack(random_weight(rng, format, (1000, 1100))), mixed_rows(rng, 40, 1100)
    nibblas.set_threads(1)
    expected = nibblas.matmul(x, weight, None, precision)
    for threads in THREADS[1:]:
        nibblas.set_threads(threads)
        for rows in [1, 5, 40]:
            assert_same_bits(nibblas.matmul(x[:rows], weight, None, precision), expected[:rows])


@CASES
def test_accurate_products_on_every_tier(rng, format, act_order):
    q = random_weight(rng, format, (75, 1203), act_order=act_order)[:, 3:]
    x, bias = mixed_rows(rng, 120, 1200), gaussian(rng, 75)
    nibblas.set_isa("portable")
    expected = nibblas.matmul(x, nibblas.pack(q), bias)
    for isa in nibblas.available_isas():
        nibblas.set_isa(isa)
        weight = nibblas.pack(q)
        assert weight.isa == isa
        for rows in [1, 3, 20, 120]:
            assert_same_bits(nibblas.matmul(x[:rows], weight, bias), expected[:rows])


@pytest.mark.parametrize(
    ("format", "weight_exponent"),
    [("fp8-block", 0), ("mxfp8", 0), ("bf16", 0), ("bf16", -60), ("bf16", -125)],
)
def test_bf16_rows_give_the_bits_of_the_same_rows_in_f32(isa, rng, format, weight_exponent):
    """Small values face the weights, and a large one keeps their row from being scaled up."""
    floats = gaussian(rng, (40, 300)) * np.float32(2.0**weight_exponent)
    floats[:, 0] = 0
    weight = nibblas.pack(nibblas.quantize(floats, format))
    for exponent in range(-132, 61, 4):
        x = (gaussian(rng, (rng.choice([1, 5, 40]), 300)) * 2.0**exponent).astype(bfloat16)
        x[:, 0] = 1
        expected = nibblas.matmul(x.astype(np.float32), weight)
        assert_same_bits(nibblas.matmul(x, weight, out_dtype=np.float32), expected)


@pytest.mark.parametrize("format", ["int8-g64", "uint8-g64", "uint4-g64"])
def test_the_largest_sums_in_a_tall_batch(isa, rng, format):
    """Codes and zero points lie at the ends of their range, and every activation fills 16 bits."""
    arrays = arrays_of(random_weight(rng, format, (40, 256)))
    arrays["codes"] = rng.choice(np.uint8([0, 255]), (40, 1)) | np.zeros_like(arrays["codes"])
    if "zeros" in arrays:
        largest = 255 if "8" in format else 15
        arrays["zeros"] = rng.choice(np.uint8([0, largest]), arrays["zeros"].shape)
    weight = nibblas.pack(nibblas.Quantized(format, (40, 256), **arrays))
    x = np.where(rng.random((300, 256)) < rng.integers(3, size=(300, 1)) / 2, 1, -1).astype("f4")
    alone = np.stack([nibblas.matmul(row, weight) for row in x])
    for rows in 20, 300:
        assert_same_bits(nibblas.matmul(x[:rows], weight), alone[:rows])


@CASES
def test_a_token_in_any_batch(isa, rng, format, act_order, precision):
    gate_up, down = (
        nibblas.pack(random_weight(rng, format, shape, act_order=act_order))
        for shape in [(5, 144, 100), (5, 100, 72)]
    )
    x, (ids, weights) = mixed_rows(rng, 17, 100), random_routing(rng, 17, 5, 3)

    def layer(picks):
        y = nibblas.moe(x[picks], gate_up, down, ids[picks], weights[picks], precision=precision)
        slots = nibblas.matmul_experts(x[picks], gate_up, ids[picks], None, precision)
        return np.hstack([y, slots.reshape(len(y), -1)])

    alone = np.vstack([layer([token]) for token in range(17)])
    for threads, batches in zip(THREADS, [[2, 5, 64], [3, 257], [4, 17], [1, 9, 30]], strict=True):
        nibblas.set_threads(threads)
        for tokens in batches:
            picks = rng.integers(17, size=tokens)
            assert_same_bits(layer(picks), alone[picks])


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "clamped_swiglu", "relu2"])
def test_accurate_layers_on_every_tier(rng, activation, scoring):
    gate_up = random_weight(rng, "mxfp4", (6, 75 if activation == "relu2" else 150, 96))
    down = random_weight(rng, "nvfp4", (6, 96, 75))
    x, logits = 3 * gaussian(rng, (21, 96)), gaussian(rng, (21, 6))
    results = []
    for isa in nibblas.available_isas():
        nibblas.set_isa(isa)
        routing = nibblas.route(logits, 3, scoring=scoring)
        y = nibblas.moe(x, nibblas.pack(gate_up), nibblas.pack(down), *routing, activation)
        results.append(y)
        assert_same_bits(y, results[0])
