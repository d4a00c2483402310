"""What must hold for any float model that calibration opens."""

import copy
from unittest import mock

import torch

from nibblas.calibration import _generation


def in_f32(source):
    return copy.deepcopy(source.model).float()


def unlocated(source):
    """Return the layers that have no place, and check that the others have their values there."""
    places = {name: source.locate(name) for name in source.checkpoint.layers}
    for name, place in places.items():
        if place:
            values = source.model.get_parameter(place.parameter)
            values = values.mT if place.transposed else values
            values = values if place.expert is None else values[place.expert]
            expected = torch.from_numpy(source.checkpoint.expand(name))
            assert torch.equal(values[..., place.rows, :].float(), expected), name
    return {name for name, place in places.items() if place is None}


def distance_when_writing(source, length=12):
    """How far the logits that each token was drawn from are from those of a plain forward pass."""
    windows = torch.full((4, length), _generation.FREE)
    windows[:, 0], windows[0, :4] = torch.arange(5, 9), 9
    with mock.patch.object(_generation, "sample", wraps=_generation.sample) as sample:
        arguments = 150, torch.Generator().manual_seed(0), torch.device("cpu"), None
        windows = _generation.generate(source, windows, *arguments)
    assert (windows[0, :4] == 9).all()
    logits = torch.stack([call.args[0] for call in sample.call_args_list[1 - length :]], 1).float()
    expected = in_f32(source)(windows, use_cache=False).logits[:, :-1, :150]
    # The median place, since rounding may make a router choose otherwise at a few.
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
