"""Few rows, short rows and whole blocks each take their own way, to the same bytes and values."""

import numpy as np
import pytest
from reference import BF16, decode, spec
from samples import FORMATS, assert_same_arrays, gaussian, random_weight

import nibblas

BY_ROW = [f for f in [*FORMATS, "uint3-g48"] if (spec(f).block or (1,))[0] == 1]


def in_whole_bands(weights, format, **options):
    """Quantizes the rows among others, with gaps between them, on one thread."""
    rows, columns = weights.shape
    tall = np.zeros((-(-rows // 16) * 16, columns + 1), weights.dtype)
    tall[:rows, :columns] = weights
    nibblas.set_threads(1)
    return nibblas.quantize(tall[:, :columns], format, **options)[:rows]


@pytest.mark.parametrize("format", BY_ROW)
def test_bytes_do_not_depend_on_the_shape(isa, rng, format):
    options = {"global_scale": 0.01} if format == "nvfp4" else {}
    for shape, dtype in ((2, 1571), np.float32), ((3, 1536), BF16), ((70, 32), np.float16):
        weights = gaussian(rng, shape, dtype)
        weights[1, 20] = np.nan
        q = nibblas.quantize(weights, format, **options)
        assert_same_arrays(q, in_whole_bands(weights, format, **options))


@pytest.mark.parametrize("format", ["mxfp4", "q5_1", "q4_k", "uint4-channel", "bf16"])
def test_threads_share_the_rows_of_one_band(rng, format):
    weights = gaussian(rng, (16, 9001))
    nibblas.set_threads(4)
    assert_same_arrays(nibblas.quantize(weights, format), in_whole_bands(weights, format))


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1"])
def test_whole_blocks_are_packed_as_those_beside_a_short_one(isa, rng, format):
    weights = gaussian(rng, (32, 65))
    weights[:8] += 3000  # an offset that f16 rounds by many steps
    weights[8:12] *= 1e-7
    whole = nibblas.quantize(weights[:, :64], format)
    np.testing.assert_array_equal(decode(whole), decode(nibblas.quantize(weights, format))[:, :64])


@pytest.mark.parametrize("format", ["q4_1", "q4_k", "f16"])
def test_a_weight_out_of_reach_is_found_wherever_it_lies(rng, format):
    for place in (3, 5), (16, 900), (16, 1570):
        weights = gaussian(rng, (17, 1571))
        weights[place], weights[place[0], place[1] - 1] = -1e9, np.nan
        with pytest.raises(ValueError, match=r"reach 1e\+09"):
            nibblas.quantize(weights, format)


@pytest.mark.parametrize("format", [*FORMATS, "uint3-g48"])
def test_many_short_rows_expand_to_their_values(isa, rng, format):
    for shape, cut in ((300, 37), np.s_[:]), ((150, 270), np.s_[101:, 1:]):
        q = random_weight(rng, format, shape)
        np.testing.assert_allclose(q[cut].dequantize(), decode(q)[cut], rtol=2**-23)
