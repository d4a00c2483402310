"""A packed weight gives back exactly what was packed."""

import pickle

import numpy as np
import pytest
import reference
from safetensors.numpy import save_file
from samples import FORMATS, INTEGER_KINDS, arrays_of, assert_same_bits, gaussian, random_weight

import nibblas


def assert_unpacks_to(weight, parts):
    for found, part in zip(nibblas.unpack(weight), parts, strict=True):
        assert (found.format, found.shape) == (part.format, part.shape)
        assert_same_bits(reference.decode(found), reference.decode(part))


@pytest.mark.parametrize("format", [*FORMATS, "uint5-g48-offset", "int3-channel"])
def test_every_format(rng, isa, format):
    q = random_weight(rng, format, (2, 135, 512))
    (found,) = nibblas.unpack(nibblas.pack(q))
    for name, array in arrays_of(q).items():
        np.testing.assert_array_equal(getattr(found, name), array, strict=True)
    for first, end in (3, 300), (101, 102), (277, 511):
        parts = [q[1, 120:131, first:end], q[0, 7:40, first:end]]
        weight = nibblas.pack(parts)
        expected = [q.dequantize()[1, 120:131, first:end], q.dequantize()[0, 7:40, first:end]]
        assert_same_bits(weight.dequantize(), np.concatenate(expected))


@pytest.mark.parametrize(
    "format", [*(format for format in INTEGER_KINDS if "-g" in format), "int3-g32", "uint6-g64"]
)
def test_parts_and_experts_with_their_own_act_order(rng, isa, format):
    parts = [random_weight(rng, format, (3, rows, 256), act_order=True) for rows in (37, 5)]
    assert_unpacks_to(nibblas.pack(parts), parts)
    shards = [part[:, :, 33:37] for part in parts]
    expected = np.concatenate([reference.decode(part)[:, :, 33:37] for part in parts], 1)
    assert_same_bits(nibblas.pack(shards).dequantize(), expected.astype(np.float32))


def test_a_row_with_nan_keeps_the_global_scale(rng):
    q = random_weight(rng, "nvfp4", (3, 32))
    q.scales[0, 0] = 0x7F
    np.testing.assert_array_equal(nibblas.pack(q).dequantize(), q.dequantize())


def test_a_weight_from_a_checkpoint_is_pickled(rng, tmp_path):
    layers = {name: gaussian(rng, (200, 160)) for name in "ab"}
    save_file({f"{name}.weight": w for name, w in layers.items()}, tmp_path / "model.safetensors")
    cuts = {"rows": [slice(100, 200), slice(8)], "columns": slice(14, 150)}
    weight = nibblas.open_checkpoint(tmp_path).pack(["a", "b"], format="fp8-block", **cuts)
    expected = [
        nibblas.quantize(w, "fp8-block", rounding="search").dequantize()[rows, 14:150]
        for w, rows in zip(layers.values(), cuts["rows"], strict=True)
    ]
    assert_same_bits(pickle.loads(pickle.dumps(weight)).dequantize(), np.concatenate(expected))
