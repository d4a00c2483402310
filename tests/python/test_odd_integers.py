"""The int and uint formats of 2, 3, 5 and 6 bits."""

import numpy as np
import pytest
from reference import BF16, decode, spec, unpacked_codes, wide
from samples import assert_same_bits, check_matmul, from_codes, gaussian, random_weight

import nibblas

WIDTHS = 2, 3, 5, 6
FORMATS = [
    name.format(bits)
    for bits in WIDTHS
    for name in ("int{}-g32", "int{}-channel", "uint{}-g128", "uint{}-g48-offset")
]
each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
def test_weights_take_the_nearest_of_all_the_codes(isa, rng, format):
    weights = gaussian(rng, (37, 301))
    weights[0] -= 2
    q = nibblas.quantize(weights, format)
    assert set(unpacked_codes(q).ravel()) == set(range(2 ** spec(format).bits))
    steps = wide(q.scales)[:, np.arange(301) // spec(format).block[1]]
    assert (abs(decode(q) - weights) <= 0.501 * steps).all()
    assert_same_bits(q.dequantize(), decode(q).astype(np.float32))


@each_format
def test_each_way_of_quantizing_improves_on_the_last(rng, format):
    weights = gaussian(rng, (32, 192), BF16)
    x = gaussian(rng, (600, 192)) @ (gaussian(rng, (192, 192)) / np.arange(1, 193)[:, None] ** 0.6)
    x *= np.exp(rng.standard_normal(192))
    ways = {}, {"rounding": "search"}, {"importance": (x * x).sum(0)}, {"hessian": x.T @ x}
    plain, searched, weighted, fed = (
        decode(nibblas.quantize(weights, format, **way)) - wide(weights) for way in ways
    )
    assert np.sum(searched**2) < np.sum(plain**2)
    assert np.sum((weighted * np.std(x, 0)) ** 2) < np.sum((searched * np.std(x, 0)) ** 2)
    assert np.sum((x @ fed.T) ** 2) < 0.6 * np.sum((x @ weighted.T) ** 2)


@each_format
def test_products_of_a_weight_and_of_a_shard(isa, rng, format):
    q = random_weight(rng, format, (37, 601))
    for rows, cut in (1, np.s_[:, :]), (3, np.s_[3:, 21:590]), (20, np.s_[:, :]):
        check_matmul(gaussian(rng, (rows, q[cut].shape[1])), q[cut], decoded=decode(q)[cut])


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_largest_sums_do_not_overflow(isa, bits):
    codes = np.repeat(np.uint8([[0], [2**bits - 1]]), 1024, axis=1)
    scales, zeros = np.ones((2, 1), np.float32), 2**bits - 1 - codes[:, :1]
    for q in (
        from_codes(f"int{bits}-channel", codes, scales=scales),
        from_codes(f"uint{bits}-channel", codes, scales=scales, zeros=zeros),
    ):
        for rows in 1, 20:
            check_matmul(np.ones((rows, 1024), np.float32), q)


@pytest.mark.parametrize("bits", WIDTHS)
def test_act_order_of_a_weight_and_of_a_shard(isa, rng, bits):
    q = random_weight(rng, f"uint{bits}-g32", (37, 203), act_order=True)
    for cut in np.s_[:, :], np.s_[3:, 21:190]:
        assert_same_bits(q[cut].dequantize(), decode(q)[cut].astype(np.float32))
        check_matmul(gaussian(rng, (3, q[cut].shape[1])), q[cut], decoded=decode(q)[cut])
