"""Every type of model, packed by `from_pretrained`, against the same values in floats."""

import copy
import os
import warnings

import pytest
import round_trip
import torch

from nibblas.hf import NibblasConfig

QUICK = "llava", "neomme"

# The refusals that docs/transformers.md lists.
REFUSALS = "nibblas does not know a", "no linear layers and experts to quantize"


def test_it_runs_packed_and_is_saved_with_its_values(kind, scratch, request):
    if kind not in QUICK and not os.environ.get("NIBBLAS_STRESS"):
        pytest.skip("make stress runs it")
    if kind == "chinese_clip":
        pytest.skip("transformers alone zeroes a stored row of its embedding")
    model = request.getfixturevalue("model")
    try:
        original = round_trip.Original(model)
    except (OSError, AttributeError) as error:
        pytest.skip(f"transformers does not load the float model: {error}")
    if original.unmatched:
        pytest.skip("transformers does not find the float model's own tensors")

    def load(folder, format=None):
        config = NibblasConfig(format)
        return round_trip.load(folder, quantization_config=config, dtype=torch.float32)[0]

    try:
        packed = load(model, "int8-g32")
    except ValueError as error:
        if any(refusal in str(error) for refusal in REFUSALS):
            pytest.skip(str(error))
        raise
    assert packed.num_parameters() == original.model.num_parameters()
    floats = copy.deepcopy(packed).dequantize()
    values = floats.state_dict()
    for name, weight in original.model.state_dict().items():
        is_same = torch.equal(values[name], weight.to(values[name].dtype))  # as infinite bounds are
        assert is_same or round_trip.distance(values[name], weight) < 0.02, name

    with warnings.catch_warnings(action="ignore"):  # of what transformers alone could not load
        packed.save_pretrained(scratch / "saved")
    again = load(scratch / "saved")
    if original.runs:
        expected = round_trip.outputs(floats)
        assert not round_trip.token_error(round_trip.outputs(packed), expected) > 5e-3
        assert not round_trip.token_error(round_trip.outputs(again), expected) > 5e-3
    for name, weight in again.dequantize().state_dict().items():
        assert torch.equal(weight, values[name]), name
