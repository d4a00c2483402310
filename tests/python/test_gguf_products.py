"""Products by GGUF's formats, with the gguf package as the oracle for their values."""

import gguf
import numpy as np
import pytest
import reference
from gguf_blocks import by_gguf
from reference import BOUNDS, GGUF_FORMATS, SUB_BLOCKS, spec, wide
from samples import assert_same_bits, check_matmul, from_codes, gaussian, random_weight, with_zeros
from test_gguf_formats import any_bits

import nibblas

each_format = pytest.mark.parametrize("format", GGUF_FORMATS)

# One row, a tile, two tiles, first tiles of either height that widen, and widening apart.
BATCHES = 1, 4, 7, 16, 19, 70


@each_format
def test_a_packed_weight_holds_the_values_of_gguf(isa, rng, format):
    q = any_bits(rng, format, (37, 512))
    values = by_gguf(q)
    for start in 0, 16, 31, 225, 256, 300:
        # Each row of the identity is one outlier, which meets its weights exactly.
        y = nibblas.matmul(np.eye(512 - start, dtype=np.float32), nibblas.pack(q[:, start:]))
        np.testing.assert_array_equal(y.T, values[:, start:])


@each_format
def test_every_cut_within_a_block(isa, rng, format):
    q = random_weight(rng, format, (70, 768))
    values = by_gguf(q)
    for start in range(0, 290, 13):
        cut = np.s_[:, start : int(rng.integers(start + 200, 769))]
        check_matmul(gaussian(rng, (2, q[cut].shape[1])), q[cut], decoded=wide(values[cut]))


@each_format
def test_a_row_has_the_same_bits_in_any_batch(isa, rng, format, precision):
    whole = random_weight(rng, format, (70, 1280))
    weight, x = nibblas.pack(whole[:, 45:1271]), gaussian(rng, (BATCHES[-1], 1226))
    y = nibblas.matmul(x, weight, None, precision)
    reference.product(x, wide(by_gguf(whole)[:, 45:1271])).check(y, BOUNDS[precision])
    for rows in BATCHES:
        assert_same_bits(nibblas.matmul(x[-rows:], weight, None, precision), y[-rows:])


@each_format
def test_extreme_codes_meet_extreme_activations(isa, format):
    signs = np.array([np.where(np.arange(512) // run % 2, -1, 1) for run in (1, 2, 4, 8, 16, 512)])
    signs = np.vstack([signs, -signs])
    codes = np.tile(np.where(signs < 0, 0, 2 ** spec(format).bits - 1), (6, 1))
    arrays = {"scales": np.ones((72, 512 // spec(format).block[1]), np.float16)}
    if spec(format).zero:
        arrays["offsets"] = -arrays["scales"]
    if format in SUB_BLOCKS:
        width, entries = SUB_BLOCKS[format]
        ends = np.resize([entries[-1], entries[0] or 1], (512 // width, 72)).T
        arrays["sub_scales"] = ends.astype(np.int8 if entries[0] else np.uint8)
        if spec(format).zero:
            arrays["minimums"] = arrays["sub_scales"]
    q = from_codes(format, codes, **arrays)
    weight = nibblas.pack(q)
    for rows in BATCHES:
        x = np.resize(signs[::-1], (rows, 512)).astype(np.float32)
        for precision in BOUNDS:  # both hold these activations exactly
            y = nibblas.matmul(x, weight, None, precision)
            reference.product(x, wide(by_gguf(q))).check(y, 1e-6)


@each_format
def test_fast_rounds_an_input_by_no_more_than_the_manual_says(isa, rng, format):
    """Each output meets one input, but for IQ4, which has no zero."""
    q, x = with_zeros(rng, format, (512, 512), ~np.eye(512, dtype=bool)), gaussian(rng, (20, 512))
    x[:, 5::200] *= 30
    block = 128 if format in SUB_BLOCKS else 32
    largest = abs(x).reshape(20, -1, block).max(axis=2).repeat(block, axis=1)
    divisor = {"q2": 244, "q3": 244, "q4": 236, "q5": 220}.get(format[:2], 250)
    y, values = nibblas.matmul(x, nibblas.pack(q), precision="fast"), wide(by_gguf(q))
    cancelled = 1e-5 * largest.max() * abs(values).max()  # by offsets, in f32
    assert (abs(y - x @ values.T) <= largest @ abs(values).T / divisor + cancelled).all()


@each_format
@pytest.mark.parametrize("shape", [(512, 2048), (2048, 768), (1024, 14336)])
def test_a_packed_weight_is_within_5_percent_of_its_size_in_gguf(rng, format, shape):
    elements, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    weight = nibblas.pack([random_weight(rng, format, (32, shape[1]))] * (shape[0] // 32))
    assert weight.nbytes <= 1.05 * np.prod(shape) / elements * block_bytes
