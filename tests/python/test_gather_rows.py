"""Rows of an embedding. tests/c/test_rows.c goes through the formats."""

import numpy as np
import pytest
import torch
from reference import decode
from samples import random_weight

import nibblas


@pytest.mark.parametrize("packs", [False, True])
def test_ids_of_any_shape_and_kind(rng, packs):
    quantized = random_weight(rng, "mxfp4", (50, 96))
    embedding = nibblas.pack(quantized) if packs else quantized
    ids = rng.integers(0, 50, (3, 5)).T
    assert np.array_equal(nibblas.gather_rows(embedding, ids), decode(quantized)[ids])
    rows = nibblas.gather_rows(embedding, torch.from_numpy(ids), out_dtype=torch.bfloat16)
    assert torch.equal(rows, torch.from_numpy(decode(quantized)[ids]).bfloat16())
    assert nibblas.gather_rows(embedding, ids[:0]).shape == (0, 3, 96)
    for id, message in (50, "the embedding has 50 rows"), (2**32, "out of range"):
        with pytest.raises(ValueError, match=message):
            nibblas.gather_rows(embedding, np.array([id]))
