"""Checkpoints that real producers wrote decode to those producers' own values."""

import hashlib
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference
from samples import gaussian

import nibblas

HERE = Path(__file__).parent
FIXTURES = sorted(path.name for path in (HERE / "fixtures").iterdir())
ROW_STEP = 5  # of the values in the .npz files
DTYPES = {dtype.name: dtype for dtype in reference.FLOATS}


def digest(values):
    return hashlib.sha256((values.astype("<f4") + np.float32(0)).tobytes()).hexdigest()[:16]


def assert_within_rounding(q, theirs, dtype):
    """The producer rounds a scale or a product to `dtype`, and then its result."""
    ours = reference.decode(q)
    product = np.abs(ours)
    if q.offsets is not None:
        product = np.abs(
            ours - np.repeat(reference.wide(q.offsets), q.shape[-1] // q.offsets.shape[-1], -1)
        )
    bound = (product + np.abs(ours)) * ml_dtypes.finfo(dtype).eps.astype(float) * 0.51
    assert (np.abs(ours[..., ::ROW_STEP, :] - theirs) <= bound[..., ::ROW_STEP, :]).all()


@pytest.mark.parametrize("fixture", FIXTURES)
def test_layers_decode_to_the_producers_values(fixture):
    record = HERE / "decoded" / f"{fixture}.json"
    layers = json.loads(record.read_text())
    rows = np.load(record.with_suffix(".npz")) if record.with_suffix(".npz").exists() else None
    checkpoint = nibblas.open_checkpoint(HERE / "fixtures" / fixture)
    assert layers
    for name, theirs in layers.items():
        q, dtype = checkpoint[name], DTYPES[theirs["dtype"]]
        assert list(q.shape) == theirs["shape"], name
        if rows is None:
            assert digest(q.dequantize(out_dtype=dtype)) == theirs["digest"], name
        else:
            assert_within_rounding(q, rows[name], dtype)

    checked = {tensor for name in layers for tensor in checkpoint.layers[name].tensors}
    for name, layer in checkpoint.layers.items():
        assert layer.convention == "float" or checked.issuperset(layer.tensors), name


@pytest.mark.parametrize("fixture", FIXTURES)
def test_a_shard_has_the_values_of_the_whole(fixture):
    checkpoint = nibblas.open_checkpoint(HERE / "fixtures" / fixture)
    for name, q in checkpoint.items():
        rows, columns = (slice(size // 3, size - size // 7) for size in q.shape[-2:])
        shard = checkpoint.read(name, rows=rows, columns=columns)
        np.testing.assert_array_equal(shard.dequantize(), q.dequantize()[..., rows, columns], name)


@pytest.mark.parametrize("fixture", FIXTURES)
def test_every_layer_packs_and_runs(fixture):
    rng = np.random.default_rng(0)
    checkpoint = nibblas.open_checkpoint(HERE / "fixtures" / fixture)
    for name, q in checkpoint.items():
        x, values = gaussian(rng, (2, q.shape[-1])), reference.decode(q)
        if len(q.shape) == 2:
            expected, y = reference.product(x, values), nibblas.matmul(x, checkpoint.pack(name))
        else:
            ids = np.tile(np.arange(len(values)), (2, 1))
            expected = reference.expert_product(x, values, ids)
            y = nibblas.matmul_experts(x, checkpoint.pack(name), ids)
        expected.check(y, reference.BOUNDS["accurate"])


@pytest.mark.parametrize("fixture", FIXTURES)
def test_inspecting_finds_nothing_wrong(fixture):
    assert not nibblas.inspect_checkpoint(HERE / "fixtures" / fixture).problems
